"""Standard errors, tests and measures of fit, and Firth's bias-reduced estimates."""
