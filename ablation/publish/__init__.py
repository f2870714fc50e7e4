"""From a fit's results to a folder that can be uploaded as it is. It runs no model and uploads nothing."""
