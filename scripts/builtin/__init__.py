"""The parts of train_builtin.py."""
