"""Many two-class models in one call: `fit_many`, its result, and `OneVsRestClassifier`."""
