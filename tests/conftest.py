import os

from tokenmill.wording import use_flags

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
use_flags()  # Tests match messages as the source has them. test_wording.py covers what Python callers see.
