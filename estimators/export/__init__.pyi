from .loading import ExportedModel as ExportedModel
from .loading import load_export as load_export
from .versions import is_export as is_export
