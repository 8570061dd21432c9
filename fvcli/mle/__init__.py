"""mle: a Gaussian or a Poisson for each class, by maximum likelihood or by Bayes. Start at run.py."""
