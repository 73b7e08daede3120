import pytest
from families import CONTEXT, FAMILIES, Puppet, write_family

from localspec.engine.isolation.engine_thread import on_engine_thread
from localspec.engine.knobs import Knobs
from localspec.engine.llama.model import LlamaModel


@pytest.fixture(scope="session")
def puppets(tmp_path_factory):
    """`puppets(family)` takes a Family or the name of one. `context` limits prompts; the model never runs."""
    made, models = {}, []

    def puppet(family, context=CONTEXT):
        family = FAMILIES.get(family, family)
        if (family, context) not in made:
            path = write_family(tmp_path_factory.mktemp("family") / "model.gguf", family)
            knobs = Knobs(n_threads=1, context_length=256)
            models.append(on_engine_thread(lambda: LlamaModel(path, knobs)))
            made[family, context] = Puppet(models[-1].vocabulary, family.style, context)
        return made[family, context]

    yield puppet
    for model in models:
        model.close()


@pytest.fixture(params=FAMILIES)
def puppet(request, puppets):
    return puppets(request.param)
