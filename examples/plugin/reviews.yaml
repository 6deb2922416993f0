# Predicts a range for a review's stars. After `pip install .` here: estimators train reviews.yaml
model_dir: runs/reviews
data: {train: reviews.ltsv, label: stars, batch_size: 4, epochs: 50, shuffle: true}
columns:
  text: {type: tfidf, max_words: 8}
  price: {type: numeric, normalizer_fn: standard}
model:
  type: ResidualEstimator
  units: 8
  head: {type: QuantileHead, quantiles: [0.1, 0.5, 0.9], metrics: [relative_error]}
