"""Process launchers, fake samplers and reference models that the tests share."""
