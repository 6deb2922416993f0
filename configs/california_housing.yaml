# What is the median house in a district of California worth, in dollars?
# The file is datasets/housing/housing.csv in github.com/ageron/handson-ml2 (Pace and Barry, 1997).
model_dir: runs/california_housing

data:
  train: ../../shared/data/california_housing/housing.csv.gz
  eval: 0.2
  label: median_house_value
  epochs: 12
  shuffle: true

columns:
  numbers:
    type: numeric
    for_each: [longitude, latitude, housing_median_age, total_rooms, total_bedrooms, population,
               households, median_income]
    normalizer_fn: standard  # It also fills the blanks of total_bedrooms with the mean.
  coast: {type: indicator, categorical_column: {type: vocabulary, key: ocean_proximity}}

  east: {type: bucketized, source_column: {type: numeric, key: longitude}, num_quantiles: 64}
  north: {type: bucketized, source_column: {type: numeric, key: latitude}, num_quantiles: 64}
  east_vector: {type: embedding, categorical_column: east, dimension: 4}
  north_vector: {type: embedding, categorical_column: north, dimension: 4}
  map_square: {type: crossed, keys: [east, north], hash_bucket_size: 10000}

model:
  type: DNNLinearCombinedRegressor
  linear_feature_columns: [map_square]
  dnn_feature_columns: [numbers, coast, east_vector, north_vector]
  dnn_hidden_units: [64, 32]
  label_normalizer: standard  # Trains on scaled labels. Predictions and metrics stay in dollars.
  optimizer:
    type: adam
    learning_rate: {type: cosine_decay_schedule, init_value: 0.01, decay_steps: 780, alpha: 0.05}
