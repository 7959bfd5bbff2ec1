"""Hold each quantized layer, on the reference run's inputs, to the reference layer, so that no error compounds."""
