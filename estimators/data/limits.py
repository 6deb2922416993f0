"""Sizes past which input is refused, since it is more likely damaged than meant."""

FIELD_BYTES = 16 << 20
RECORD_BYTES = 64 << 20
FIELDS_PER_ROW = 100_000
VALUES_PER_ROW = 1 << 20
SPARSE_PLACES = 1 << 26
