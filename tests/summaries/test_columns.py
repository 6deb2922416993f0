import logging
import re

import optax

import estimators as es
from estimators import feature_column as fc


def test_the_table_says_what_each_column_costs_and_how_it_trains(caplog):
    def ids(key, size):
        return fc.categorical_column_with_identity(key, size)

    hostile = "[bold]x[/]:smile:\x1b[2J"
    user, frozen, whole = (fc.embedding_column(ids(key, 1000), 4) for key in ("user", "ice", "all"))
    shared = fc.shared_embeddings([ids("p", 10), ids("q", 10)], 2)
    dense = [fc.numeric_column(hostile, shape=1), fc.indicator_column(ids("kind", 7))]
    model = es.DNNLinearCombinedRegressor(
        linear_feature_columns=[ids("city", 50)],
        linear_optimizer="Ftrl",
        dnn_feature_columns=[user, frozen, whole, *shared, *dense],
        dnn_hidden_units=[],
        dnn_optimizer=optax.adagrad(0.05),
        embedding_lr_multipliers={user: 0.5, frozen: 0, shared[0]: optax.constant_schedule(1.0)},
        table_optimizers={whole: optax.lamb(0.1)},
    )
    features = {key: [1] for key in ("user", "ice", "all", "p", "q", "kind", "city", hostile)}

    with caplog.at_level(logging.INFO, "estimators.summaries"):
        model.train((features, [1.0]))

    [text] = [message for message in caplog.messages if message.startswith("The columns")]
    assert ["|".join(re.split(r"\s{2,}", line.strip())) for line in text.splitlines()[3:]] == [
        r"[bold]x[/]:smile:\x1b[2J|numeric|1",
        "all_embedding|embedding|1,000|4|48.0 kB|adam 0.1|1|dense",
        "city|identity, linear|50|1|600 bytes|Ftrl 0.005|1|sparse",
        "ice_embedding|embedding|1,000|4|16.0 kB|0|frozen",
        "kind_indicator|indicator|7",
        "p_shared_embedding|embedding|10|2|160 bytes|adagrad 0.05|schedule|sparse",
        "q_shared_embedding|embedding|10|2|shared|adagrad 0.05|schedule|sparse",
        "user_embedding|embedding|1,000|4|32.0 kB|adagrad 0.05|0.5|sparse",
    ]
