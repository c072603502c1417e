"""SingularityCE. It runs where Apptainer's code does."""
