"""Python runs this at start-up, so it reaches vLLM's interpreter through any wrapper script."""

import importlib
import importlib.util
import json
import os
from pathlib import Path

if __name__ == "sitecustomize" and importlib.util.find_spec("vllm"):
    try:
        versions = importlib.import_module("rollwise_worker").software()
        Path(os.environ["ROLLWISE_VERSIONS_FILE"]).write_text(json.dumps(versions))
    finally:
        os._exit(0)
