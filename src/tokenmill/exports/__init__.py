"""A token store in other trainers' layouts."""
