"""The objects that `morec.train` builds from a dataset and a config, without a run directory."""

from functools import cached_property

from morec_jax.data.rewards import fit_reward
from morec_jax.data.splits import split_dataset
from morec_jax.features.observations import ObservationBuilder
from morec_jax.features.statistics import fit_statistics
from morec_jax.models.base import DataSpec, build_model
from morec_jax.registry import create_config
from morec_jax.training.input_pipeline import InputPipeline
from morec_jax.training.labeler import fit_labeler


class TrainingSetup:
    """`dataset`, `config`, `split` and `builder` are as in a `Run`."""

    def __init__(self, dataset, model="drl_morec", *, vectors=None, **settings):
        self.dataset, self.config = dataset, create_config(model, **settings)
        self.split = split_dataset(dataset, self.config)
        reward = fit_reward(self.split.training, self.config)
        self.statistics = fit_statistics(self.split.training, reward, self.config.graph, vectors)
        self.builder = ObservationBuilder.create(self.config, dataset, self.statistics)
        self.model = build_model(self.config, DataSpec.from_dataset(dataset, self.statistics))

    @cached_property
    def labeler(self):
        return fit_labeler(self.split.training, self.builder)

    def create_pipeline(self, max_coefficient=0.0, pipeline_class=InputPipeline):
        return pipeline_class(self.split.training, self.builder, self.labeler, max_coefficient)
