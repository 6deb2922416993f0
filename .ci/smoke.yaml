model_dir: model
data: {train: smoke.csv, eval: smoke.csv, label: sold, epochs: 20}
columns:
  price: {type: numeric, normalizer_fn: standard}
  city: {type: embedding, categorical_column: {type: vocabulary}, dimension: 2}
model: {type: DNNClassifier, feature_columns: [price, city], hidden_units: [4]}
