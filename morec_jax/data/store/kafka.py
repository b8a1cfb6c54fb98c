"""The event stream on Kafka. It uses one partition, because every reader must see one order."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer, TopicPartition

from morec_jax.data.store.database import StorageError
from morec_jax.data.store.stream import READ_RECORDS, Record, decode, encode
from morec_jax.errors import InputError

TIMEOUT_SECONDS = 10
PARTITION = 0
DEFAULT_GROUP = "morec"  # never joined, but the brokers' ACLs must allow its name
_PRODUCER = {
    "enable.idempotence": True,  # implies that every in-sync replica acknowledges
    "linger.ms": 1,
    "message.timeout.ms": 1000 * TIMEOUT_SECONDS,
    "queue.buffering.max.kbytes": 64 * 1024,
}
_CONSUMER = {
    "enable.auto.commit": False,
    "auto.offset.reset": "error",
    "fetch.wait.max.ms": 10,
}


class KafkaStream:
    def __init__(self, brokers: str, topic: str, config: dict[str, str]) -> None:
        self._name, self._topic, self._position = f"Kafka topic {topic} at {brokers}", topic, -1
        self._client_error = ""  # TLS and SASL failures are reported only to `error_cb`
        self._config: dict[str, Any] = {**config, "bootstrap.servers": brokers, "log_level": 0}
        self._config["error_cb"] = self._record_client_error
        with self._errors():
            self._producer = Producer(self._config | _PRODUCER)
            # Asking a producer for a topic creates it, where the brokers allow that.
            metadata = self._producer.list_topics(topic, TIMEOUT_SECONDS).topics[topic]
            if metadata.error and metadata.error.code() != KafkaError.LEADER_NOT_AVAILABLE:
                raise InputError(f"Cannot use {self._name}: {metadata.error.str()}.")
            self._consumer = Consumer({"group.id": DEFAULT_GROUP} | self._config | _CONSUMER)

    def append(self, records: Sequence[Record], durable: bool) -> None:
        """Records that need not be durable are only queued, so slates outlast a broker's outage."""
        receipts: list[Future[KafkaError | None]] = [Future() for _ in records]
        producer = self._producer
        with self._errors():
            for record, receipt in zip(records, receipts, strict=True):
                report = partial(_report, receipt)
                producer.produce(
                    self._topic, encode(record), partition=PARTITION, on_delivery=report
                )
            producer.poll(0)
            if not durable:
                return
            while wait(receipts, 0).not_done:  # another thread's poll may collect them
                producer.poll(0.005)
            if error := next(filter(None, (receipt.result() for receipt in receipts)), None):
                raise KafkaException(error)
            self._client_error = ""

    def end(self) -> int:
        with self._errors():
            place = TopicPartition(self._topic, PARTITION)
            marks = self._consumer.get_watermark_offsets(place, TIMEOUT_SECONDS)
        if marks is None:
            raise StorageError(f"{self._name} does not answer.")
        return marks[1]

    def read(self, offset: int) -> tuple[list[Record], int]:
        with self._errors():
            if offset != self._position:
                self._consumer.assign([TopicPartition(self._topic, PARTITION, offset)])
            self._position = -1
            messages: list[Any] = self._consumer.consume(1, TIMEOUT_SECONDS)
            if not messages:
                raise StorageError(f"{self._name} does not answer.")
            messages += self._consumer.consume(READ_RECORDS - 1, 0)
            for error in filter(None, (message.error() for message in messages)):
                if error.code() == KafkaError._AUTO_OFFSET_RESET:
                    raise InputError(
                        f"{self._name} has deleted records that were not read yet. Lengthen its "
                        "retention. A trainer resumes from server.sqlite once its own index, "
                        "online/trainer*.sqlite in the run directory, is deleted."
                    )
                raise KafkaException(error)
        self._position = messages[-1].offset() + 1
        return [decode(message.value()) for message in messages], self._position

    def close(self) -> None:
        self._producer.flush(TIMEOUT_SECONDS)
        self._consumer.close()

    def _record_client_error(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:  # a summary that names no cause
            self._client_error = f" Last client error: {error.str()}"

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except BufferError:
            raise StorageError(f"{self._name} does not answer, and its queue is full.") from None
        except KafkaException as exception:
            error = exception.args[0]
            if error.code() == KafkaError.MSG_SIZE_TOO_LARGE:
                raise InputError(f"A row exceeds message.max.bytes of {self._name}.") from None
            if error.fatal() or error.code() == KafkaError._FATAL:
                # After a fatal error, an idempotent producer refuses every message.
                self._producer = Producer(self._config | _PRODUCER)
            elif hasattr(self, "_producer"):
                with suppress(KafkaException):
                    self._producer.poll(0)  # runs `error_cb`
            message = f"Cannot use {self._name}: {error.str()}.{self._client_error}"
            raise StorageError(message) from exception


def _report(receipt: Future[KafkaError | None], error: KafkaError | None, _: Any) -> None:
    receipt.set_result(error)
