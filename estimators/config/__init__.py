"""Makes estimators from declarations: a config file, or what a checkpoint stores."""
