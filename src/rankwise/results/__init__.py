"""The results of an iteration: `mask`, `indices`, `gather`, and the files of a ResultWriter."""
