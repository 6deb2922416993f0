"""TensorFlow Serving's REST API over exports. It needs the extra `serve`."""

from estimators.serving.app import create_app
from estimators.serving.server import run

__all__ = ["create_app", "run"]
