"""Real JAX, with faults that lie beside its known defects, and with a mistake in our adapter."""

from disguised import is_split, spoilt
from refshard_backends._jax.backend import JaxBackend


def _is_planted(step):
    if step.op == "conv_general_dilated":
        return step.params["feature_group_count"] > 1
    if step.op == "scatter_add":
        return len(step.params["dimension_numbers"][2]) > 1
    if step.op == "pad":
        return any(low > 0 and interior for low, _, interior in step.params["padding_config"])
    return step.op == "cumsum"


class Planted(JaxBackend):
    def run(self, question):
        answer = super().run(question)
        planted = is_split(question) and any(map(_is_planted, question.all_steps()))
        return spoilt(answer) if planted else answer


class ApiChanged(JaxBackend):
    """As if a release had dropped a function that the adapter calls."""

    def describe(self):
        import jax

        del jax.lax.rev
        return super().describe()
