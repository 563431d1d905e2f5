"""`caffe2.python.experiment_util`: a file with a line of figures for each stage of training."""

from __future__ import annotations

import platform
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

from demitasse.caffe2.runtime.errors import log

__all__ = ["ExternalLogger", "ModelTrainerLog"]


class ExternalLogger(ABC):
    """Another place for the same figures."""

    @abstractmethod
    def set_runtime_args(self, runtime_args: dict[str, Any]) -> None: ...

    @abstractmethod
    def log(self, log_dict: dict[str, Any]) -> None: ...


class ModelTrainerLog:
    """Writes `{expname}_{date}_{time}.log`: the program's arguments, and then a table."""

    def __init__(
        self,
        expname: str,
        runtime_args: Any,
        external_loggers: Iterable[ExternalLogger] | None = None,
    ) -> None:
        self.experiment_id = f"{expname}_{time.strftime('%Y%m%d_%H%M%S')}"
        self.filename, self.headers = f"{self.experiment_id}.log", list[str]()
        self.start_time = self.last_time = time.time()
        self.last_input_count, self.external_loggers = 0, list(external_loggers or ())
        self.logstr(f"# {runtime_args}")
        for each in self.external_loggers:
            given = runtime_args if isinstance(runtime_args, Mapping) else vars(runtime_args)
            origin = {"experiment_id": self.experiment_id, "hostname": platform.node()}
            each.set_runtime_args({**given, **origin})

    def logstr(self, str: str) -> None:
        with open(self.filename, "a", encoding="utf-8") as file:
            print(str, file=file)
        log.info("%s", str)

    def log(self, input_count: int, batch_count: int, additional_values: Mapping[str, Any]) -> None:
        """The counts are those since the start."""
        now = time.time()
        seconds, inputs = now - self.last_time, input_count - self.last_input_count
        self.last_time, self.last_input_count = now, input_count
        row = {
            "time_spent": seconds,
            "cumulative_time_spent": now - self.start_time,
            "input_count": inputs,
            "cumulative_input_count": input_count,
            "cumulative_batch_count": batch_count,
            "inputs_per_sec": inputs / seconds if seconds > 0 else 0.0,
            **{name: additional_values[name] for name in sorted(additional_values)},
        }
        if self.headers != list(row):
            self.headers = list(row)
            self.logstr(",".join(row))
        self.logstr(",".join(map(str, row.values())))
        for each in self.external_loggers:
            try:
                each.log(dict(row))
            except Exception:  # Training is worth more than its record.
                log.exception("%s could not log", type(each).__name__)
