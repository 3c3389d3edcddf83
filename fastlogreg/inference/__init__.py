"""Standard errors, tests and measures of fit for an unpenalised model."""
