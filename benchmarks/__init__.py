"""Speed and accuracy, through the public API. Run each as `python -m benchmarks.NAME`."""
