"""Options of serving, fine-tuning and comparison. Imports no JAX, so `--help` is fast."""

from dataclasses import dataclass

from morec_jax.config import check_fields, setting

# The fields of DataOptions that say how a table is written. The others apply at training.
READING_OPTIONS = (
    *("format", "columns", "value_columns", "timezone"),
    *("time_format", "encoding", "decimal"),
)


@dataclass(frozen=True)
class StoreOptions:
    store: str = setting(
        "",
        "The event store's directory. Default: the one that the run was last served or fine-tuned "
        "on, or else its own, RUN/online.",
    )
    kafka: str = setting(
        "",
        "Kafka brokers (host:port,...) for the store's stream. Default: those given last time, or "
        "else a file in the store.",
    )
    topic: str = setting("", "With --kafka: a topic for this store alone. Default: a new name.")
    kafka_config: str = setting("", "A file of librdkafka key=value lines, for TLS or SASL.")

    def __post_init__(self) -> None:
        check_fields(self)


@dataclass(frozen=True)
class ServeOptions(StoreOptions):
    host: str = setting("127.0.0.1", "Any address but loopback needs a token in MOREC_TOKEN.")
    port: int = setting(8080, "0 picks a free one.", high=65535)
    epsilon: float = setting(0.1, "Share of slates that explore.", high=1)


@dataclass(frozen=True)
class FinetuneOptions(StoreOptions):
    every: float = setting(300.0, "Seconds between rounds.", low=0.1, high=1e7)
    once: bool = setting(False, "Run one round and stop.")
    max_updates: int = setting(1000, "Most updates in a round.", low=1)
    offline_share: float = setting(0.25, "Share of each batch from the offline log.", high=0.95)
    window: int = setting(
        500_000, "How many of the latest served events are replayed.", low=100, high=2_000_000
    )


LOG_USERS, LOG_DAYS = 3_700, 42  # of a simulated log: about a million events
SIMULATION_OPTIONS = {"worlds", "log_users", "trial_users", "trial_days"}


@dataclass(frozen=True)
class CompareOptions:
    worlds: str = setting("quality", "Simulated worlds, separated by commas.")
    seeds: int = setting(
        3, "Repeats of the training and, if simulated, of log and trial.", low=1, high=100
    )
    first_seed: int = setting(0, "The first repeat's seed. Tune on seeds that you do not report.")
    log_users: int = setting(LOG_USERS, "Users in each 42-day training log.", low=1)
    trial_users: int = setting(15_000, "Users in each arm of a trial.", low=2)
    trial_days: int = setting(14, "Days of a trial.", low=1)
    work: str = setting("", "Folder of logs, runs and trials, to share between comparisons.")
    workers: int = setting(1, "Processes, each on its own share of the CPU cores.", low=1)

    def __post_init__(self) -> None:
        check_fields(self)

    @property
    def each_seed(self) -> range:
        return range(self.first_seed, self.first_seed + self.seeds)
