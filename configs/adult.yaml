# Does a person earn more than $50,000 a year? Wide and deep, on the two original files.
# They are "Adult" in the UCI Machine Learning Repository (Becker and Kohavi, 1996; CC BY 4.0).
model_dir: runs/adult

data:
  train: ../../shared/data/adult/adult.data.gz
  eval: {source: ../../shared/data/adult/adult.test.gz, skip_rows: 1}  # It opens with a remark.
  names: [age, workclass, fnlwgt, education, education_num, marital_status, occupation,
          relationship, race, sex, capital_gain, capital_loss, hours_per_week, native_country,
          income]
  label: income
  label_map: {"<=50K": 0, ">50K": 1, "<=50K.": 0, ">50K.": 1}  # The test file's end in a dot.
  epochs: 5
  shuffle: true

columns:
  numbers:
    type: numeric
    for_each: [age, education_num, capital_gain, capital_loss, hours_per_week]
    normalizer_fn: standard
  categories:
    type: embedding
    for_each: [workclass, education, marital_status, occupation, relationship, race, sex,
               native_country]
    categorical_column: {type: vocabulary}
    dimension: 4

  # Each has about a hundred distinct amounts, and neighbouring ones mean different things.
  amounts: {type: vocabulary, for_each: [capital_gain, capital_loss]}
  age_group: {type: bucketized, source_column: {type: numeric, key: age}, num_quantiles: 10}
  stage_of_life: {type: crossed, keys: [age_group, marital_status], hash_bucket_size: 1000}
  career: {type: crossed, keys: [education, occupation], hash_bucket_size: 1000}

model:
  type: DNNLinearCombinedClassifier
  linear_feature_columns: [amounts, stage_of_life, career]
  linear_optimizer: {type: adam, learning_rate: 0.03}
  dnn_feature_columns: [numbers, categories]
  dnn_hidden_units: [32, 16]
  dnn_optimizer: {type: adam, learning_rate: 0.003}
