"""The algorithms. Each trains from counted words and encodes distinct words."""
