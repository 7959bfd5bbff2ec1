"""The files that are read and written: YAML documents, tensors, results and known failures."""
