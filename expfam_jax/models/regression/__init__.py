"""Regressions. `objective` and `solver` serve any `Response`; the other modules build `glm`."""
