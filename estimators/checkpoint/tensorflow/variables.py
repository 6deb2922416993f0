"""What TensorFlow's estimators call each of our variables."""

import re

_INPUTS = "dnn/input_from_feature_columns"

# Ours, then TensorFlow's. The first rule that fits wins.
_RULES = [
    ("embeddings/{column}", f"{_INPUTS}/input_layer/{{column}}/embedding_weights"),
    ("embeddings/{column}", f"{_INPUTS}/{{column}}/weights"),
    ("embeddings/{column}", "input_layer/{column}/embedding_weights"),
    ("embeddings/{column}", "dense_features/{column}/embedding_weights"),
    ("embeddings/{column}_shared_embedding", "{column}_shared_embedding"),
    ("embeddings/{column}", "linear/linear_model/{column}/embedding_weights"),
    ("linear/bias", "linear/linear_model/bias_weights"),
    ("linear/bias", "linear_model/bias_weights"),
    ("linear/bias", "linear/bias_weight"),
    ("linear/{column}", "linear/linear_model/{column}/weights"),
    ("linear/{column}", "linear_model/{column}/weights"),
    ("linear/{column}", "linear/{column}/weights"),
    ("linear/{column}", "linear/{column}/weight"),
    ("{layer}/kernel", "{layer}/weights"),
    ("{layer}/bias", "{layer}/biases"),
    ("{norm}/scale", "{norm}/gamma"),
    ("{norm}/bias", "{norm}/beta"),
    ("{norm}/mean", "{norm}/moving_mean"),
    ("{norm}/var", "{norm}/moving_variance"),
]
_FIELDS = {
    "column": r"(?P<column>[^/]+)",
    "layer": r"(?P<layer>dnn/(?:hiddenlayer_\d+|logits))",
    "norm": r"(?P<norm>dnn/hiddenlayer_\d+/batchnorm_\d+)",
}
_PATTERNS = {text: re.compile(text.format(**_FIELDS)) for rule in _RULES for text in rule}


def our_name(name: str) -> str:
    """Returns our name for one of TensorFlow's variables, and any other name as it is.

    >>> our_name("linear/linear_model/city/weights"), our_name("dnn/logits/kernel")
    ('linear/city', 'dnn/logits/kernel')
    """
    for ours, theirs in _RULES:
        if match := _PATTERNS[theirs].fullmatch(name):
            return ours.format(**match.groupdict())
    return name


def scoped(variable: str) -> str:
    """Returns our name with its column spelt as TensorFlow's scopes allow.

    >>> scoped("linear/post code")
    'linear/post_code'
    """
    group, _, column = variable.partition("/")
    if group not in ("embeddings", "linear"):
        return variable
    return f"{group}/{re.sub(r'[^A-Za-z0-9_.-]', '_', column)}"


def their_names(variable: str) -> list[str]:
    """Returns the names that TensorFlow's estimators may have for one of our variables."""
    names = [
        theirs.format(**match.groupdict())
        for ours, theirs in _RULES
        if (match := _PATTERNS[ours].fullmatch(scoped(variable)))
        # A table is seldom in the linear part, and patterns for that part should not take it.
        and not (ours.startswith("embeddings/") and theirs.startswith("linear/"))
        and not (variable == "linear/bias" and "{column}" in ours)
    ]
    return names if variable.startswith(("embeddings/", "linear/")) else [variable, *names]
