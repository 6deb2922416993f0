# Will a taxi ride in Chicago end with a tip? The same config reads CSV, Parquet and TFRecord:
#   --set data.train=.../data.parquet    or    --set 'data.train=.../data_tfrecord-*.gz'
# The files are the taxi example of github.com/tensorflow/tfx (City of Chicago; Apache-2.0).
model_dir: runs/chicago_taxi

data:
  train: ../../shared/data/chicago_taxi/data.csv.gz
  eval: 0.2
  label: tips
  label_threshold: 0
  epochs: 3
  shuffle: true

columns:
  numbers:
    type: numeric
    for_each: [fare, trip_miles, trip_seconds]
    normalizer_fn: log1p
    default_value: 0
  words: {type: vocabulary, for_each: [payment_type, company]}
  # The formats store these as text, floats and integers. As int64 they all give the same ids.
  # The census tracts are left out: the TFRecord files hold them as float32, which loses digits.
  codes:
    type: vocabulary
    for_each: [trip_start_hour, pickup_community_area, dropoff_community_area]
    dtype: int64
  shift: {type: crossed, keys: [trip_start_day, trip_start_hour], hash_bucket_size: 1000}

model:
  type: DNNLinearCombinedClassifier
  linear_feature_columns: [words, codes, shift]
  dnn_feature_columns: [numbers]
  dnn_hidden_units: [16]
  optimizer: {type: adam, learning_rate: 0.05}
