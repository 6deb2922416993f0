"""The conformance cases in which we do better than TensorFlow, each with its reason."""

_UNDEFINED = "Metrics that are undefined are NaN, with a warning. TensorFlow reports 0."
_ACCUMULATED = "Each head's metrics cover all batches. TensorFlow's recorded ones cover the last."

DEVIATIONS: dict[str, str] = {
    "binary_large_batch": (
        "AUC uses every distinct score as a threshold, here and in all other cases. "
        "`num_thresholds=200` gives TensorFlow's value."
    ),
    "binary_soft_labels": (
        "In metrics, a label of 0.7 is 0.7 of a positive and 0.3 of a negative. TensorFlow counts "
        "it as a positive, and as wrong in accuracy."
    ),
    "binary_only_negatives": _UNDEFINED,
    "binary_only_positives": _UNDEFINED,
    "binary_all_weights_zero": _UNDEFINED,
    "multi_class_two_classes": "`MultiClassHead` takes two classes.",
    "multi_class_float_labels": "Whole numbers are class ids, even if they are typed as floats.",
    "multi_head": _ACCUMULATED,
    "multi_head_weights": _ACCUMULATED,
    "multi_head_logits_dict": _ACCUMULATED,
}
