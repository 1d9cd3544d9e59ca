"""One run: its settings, folder, training, evaluation and export."""
