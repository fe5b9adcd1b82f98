"""Runs lm-eval's evaluator once per setting, on answers that one sweep of the engine stored for all settings."""

import json
import logging
import random
import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager
from tqdm import tqdm

from kv_lm_eval.engine import CacheSize, Engine, Generation, Score
from kv_lm_eval.errors import UnfitDocumentsError, UsageError, unknown_name
from kv_lm_eval.harness.model import KVCompressedLM, Pending, run_pending
from kv_lm_eval.methods import Setting
from kv_lm_eval.reasoning import RULES
from kv_lm_eval.runs.downloads import fetching
from kv_lm_eval.runs.files import digest
from kv_lm_eval.runs.processes import Processes
from kv_lm_eval.runs.prompts import Keep, Prompt, Task
from kv_lm_eval.runs.software import store_versions
from kv_lm_eval.suites.session import Session
from kv_lm_eval.suites.task_code import task_code_digests
from kv_lm_eval.suites.zeroshot import AGGREGATES, RULER_MEAN

_LM_EVAL_SEED = 1234  # its default for NumPy, torch and few-shot draws
logger = logging.getLogger(__name__)


class _StoredLM(KVCompressedLM):
    """Answers for `self.setting` from the store. A miss computes every setting that the request lacks."""

    def __init__(self, session: Session) -> None:
        choices = {"kernels": session.options.kernels, "fuse": session.options.fuse, "enable_thinking": False}
        super().__init__(session.engine.model, tokenizer=session.engine.tokenizer, method="dense", **choices)
        self.session = session
        self.sizes: dict[tuple[str, int | None], list[CacheSize]] = defaultdict(list)
        self.versions: dict[tuple[str, int | None], set[str]] = defaultdict(set)  # that gave a document's answers

    def _run(
        self,
        run: Callable[..., Any],
        pending: list[Pending],
        kind: str,
        disable_tqdm: bool,
        remember: Callable[[int, Any], None],
        **options: Any,
    ) -> list[Any]:
        session, generating = self.session, kind == "generate_until"
        options.setdefault("seed", torch.initial_seed())
        described = session.engine.resolve_options(**options).describe() if generating else options
        conditions = digest(session.workspace.identity, described, RULES)
        names = {setting: digest(setting.describe()) for setting in session.settings}
        if kind == "loglikelihood_rolling":  # online settings split their windows elsewhere
            names = {setting: name for setting, name in names.items() if setting.online == self.setting.online}
        keys = [digest(conditions, vars(each.request)) for each in pending]
        store, processes = session.workspace.store, Processes.launched()
        stored, by_context = store["response"], defaultdict(list)
        lacking = [
            (index, [at for at, name in enumerate(names.values()) if f"{key}-{name}" not in stored])
            for index, key in enumerate(keys)
            if f"{key}-{names[self.setting]}" not in stored
        ]
        for index, columns in processes.agreed(lacking):
            by_context[tuple(pending[index].request.context)].append((index, columns))
        work, unfit = defaultdict(list), None
        for context in processes.share(list(by_context), len):
            for index, columns in by_context[context]:
                work[tuple(list(names)[at] for at in columns)].append(index)
        total = sum(len(settings) * len(indices) for settings, indices in work.items())
        with tqdm(total=total, desc=kind, disable=not (work and processes.leads)) as bar:
            for settings, indices in work.items():

                def keep(
                    place: int, column: int, result: Any, settings: Any = settings, indices: Any = indices
                ) -> None:
                    record = vars(result) | {"cache": vars(result.cache), "versions": store_versions(store)}
                    store.put("response", f"{keys[indices[place]]}-{names[settings[column]]}", record)
                    bar.update()

                try:
                    run_pending(run, [pending[index] for index in indices], settings, on_result=keep, **options)
                except UnfitDocumentsError as error:  # the other groups and processes finish first
                    unfit = error
        processes.wait()
        store.refresh()
        if any(f"{key}-{names[self.setting]}" not in stored for key in keys):
            raise unfit or UnfitDocumentsError(  # all processes must go on alike
                f"Another process could not run a document, or does not share the folder {store.folder}."
            )
        results = []
        for index, (key, each) in enumerate(zip(keys, pending, strict=True)):
            record = stored[f"{key}-{names[self.setting]}"].copy()
            self.versions[each.origin].add(record.pop("versions"))
            results.append((Generation if generating else Score)(**record | {"cache": CacheSize(**record["cache"])}))
            self.sizes[each.origin].append(results[-1].cache)
            remember(index, results[-1])
        return results


def _aggregate_name(aggregate: Any) -> str:
    name = getattr(aggregate, "__name__", "other")
    is_rulers = name == "aggregate_metrics" and aggregate.__module__.startswith("lm_eval.tasks.ruler.")
    return RULER_MEAN if is_rulers else name


def _metrics(task: Any) -> list[dict[str, Any]]:
    filters = [each["name"] for each in task.get_config("filter_list") or []] or ["none"]
    return [
        {
            "name": name,
            "filter": each,
            "aggregate": _aggregate_name(aggregate),
            "lower_is_better": task.higher_is_better()[name] is False,
        }
        for each in filters
        for name, aggregate in task.aggregation().items()
    ]


def _answer(sample: dict[str, Any]) -> Any:
    """What is compared with dense's: the likeliest choice, or else the responses."""
    responses = [each[0] for each in sample["resps"]]
    if len(responses) > 1 and all(isinstance(each, tuple) for each in responses):
        if "acc_mutual_info" in sample:  # the second half scores the choices without their context
            responses = responses[: len(responses) // 2]
        return int(np.argmax([logprob for logprob, _ in responses]))
    return responses


class Evaluator:
    def __init__(self, session: Session) -> None:
        self.session, self.options = session, session.options
        manager = TaskManager(
            include_path=self.options.include_path and str(self.options.include_path.resolve()),
            metadata={"pretrained": session.workspace.model_name},  # tasks that make their own data need the tokenizer
        )
        spelled = {name.lower(): name for name in manager.all_tasks} | {name: name for name in manager.all_tasks}
        self.options.tasks = list(
            dict.fromkeys(spelled.get(x) or spelled.get(x.lower(), x) for x in self.options.tasks)
        )
        for name in set(self.options.tasks) - set(manager.all_tasks):
            raise unknown_name("lm-eval task", name, manager.all_tasks, where="see `lm_eval ls tasks`")
        self.loaded: dict[str, Any] = {}
        self.groups: dict[str, tuple[str, bool]] = {}  # the task's column in the summary, and whether sizes weigh
        self.code: dict[str, list[str]] = {}
        self._seed()
        for name in self.options.tasks:
            with (
                chdir(self._data_folder()),
                fetching(f"the data of {name}"),
            ):  # datasets prefers a local folder to the hub
                found = manager.load([name])
            group = found["groups"].get(name)
            pooled = group is not None and bool(group.aggregate_metric_list)
            for task in found["tasks"]:
                self.groups.setdefault(
                    task, (name, group.aggregate_metric_list[0].weight_by_size) if pooled else (task, False)
                )
            self.loaded |= found["tasks"]
            self.code |= {task: task_code_digests(loaded) for task, loaded in found["tasks"].items()}
        self.model = _StoredLM(session)

    def _data_folder(self) -> Path:
        folder = self.options.data_dir or Path()
        if not folder.is_dir():
            raise UsageError(f"--data_dir {folder} is not a folder.")
        return folder / "hub" if self.options.data_dir and (folder / "hub").is_dir() else folder

    def _seed(self) -> None:
        """As lm-eval's own command does, when --seed is 0."""
        seed, shots = self.options.seed, self.options.num_fewshot
        random.seed(seed)
        np.random.seed(_LM_EVAL_SEED + seed)
        torch.manual_seed(_LM_EVAL_SEED + seed)
        for task in self.loaded.values():
            own = task.get_config("num_fewshot")
            task.set_config("num_fewshot", 0 if own == 0 else (own or 0) if shots is None else shots)
            task.set_fewshot_seed(_LM_EVAL_SEED + seed)

    def tasks(self) -> list[Task]:
        """A sample is a document. Its key covers its requests, and all that turns their answers into metrics."""
        self._seed()
        tasks, chat = [], self.options.apply_chat_template
        for name, task in self.loaded.items():
            if getattr(task, "UNSAFE_CODE", False):
                raise UsageError(f"{name} executes the model's output. Run it with lm_eval, which asks for consent.")
            template = {"chat_template": self.model.apply_chat_template, "fewshot_as_multiturn": True} if chat else {}
            task.build_all_requests(limit=self.options.limit, apply_chat_template=chat, **template)
            requests = defaultdict(list)
            for request in task.instances:
                requests[request.doc_id].append(request)
            metrics, config = (
                _metrics(task),
                {key: value for key, value in task.dump_config().items() if key != "metadata"},
            )
            whole = any(
                metric["aggregate"] not in AGGREGATES for metric in metrics
            )  # its value depends on all documents
            rules = digest(
                re.sub(" at 0x[0-9a-f]+", "", json.dumps(config, default=str)),
                self.code[name],
                version("lm_eval"),
                whole and len(requests),
            )
            truncated = {request.doc_id for request in self.model.truncated(task.instances)}
            prompts = [
                Prompt(
                    array("I"),
                    0,
                    {"task": name, "document": number}
                    | ({} if place else {"metrics": metrics, "group": self.groups[name]}),
                    truncated=number in truncated,
                    identity=digest(rules, number, own[0].doc, [request.args for request in own]),
                )
                for place, (number, own) in enumerate(requests.items())
            ]
            source = {"lm_eval": version("lm_eval"), "shots": task.get_config("num_fewshot")}
            tasks.append(
                Task(
                    name,
                    prompts,
                    {},
                    source | {"checksum": digest([each.identity for each in prompts])},
                    work=self._work,
                    divides_itself=True,
                )
            )
        return tasks

    def _work(
        self, engine: Engine, prompts: Sequence[Prompt], settings: Sequence[Setting], keep: Keep, seed: int
    ) -> None:
        places = {(prompt.reference["task"], prompt.reference["document"]): at for at, prompt in enumerate(prompts)}
        names = list(dict.fromkeys(name for name, _ in places))
        for column, setting in enumerate(settings):
            for name, results in self._scorable(setting, names):
                for document, output in self._outputs(name, results) if Processes.launched().leads else ():
                    if (name, document) in places:
                        keep(places[name, document], column, {"output": output, **self._measured(name, document)})

    def _scorable(self, setting: Setting, names: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each task with lm-eval's results. One with a document that cannot run is left out, and blocks no other."""
        self._seed()
        self.model.setting = setting
        self.model.sizes.clear()
        self.model.versions.clear()
        loaded = {"tasks": {name: self.loaded[name] for name in names}, "groups": {}, "group_map": {}}
        chat = dict.fromkeys(("apply_chat_template", "fewshot_as_multiturn"), self.options.apply_chat_template)
        try:
            results = evaluate(self.model, loaded, self.options.limit, bootstrap_iters=0, **chat)
        except UnfitDocumentsError as error:
            if len(names) == 1:
                logger.error("%s cannot be scored under %s. %s", names[0], setting, error)
                return
        else:
            yield from ((name, results) for name in names)
            return
        for name in names:  # the answers so far are stored
            yield from self._scorable(setting, [name])

    def _measured(self, name: str, document: int) -> dict[str, Any]:
        """A document's cache, as the mean over its requests, and the versions that answered them."""
        sizes = [vars(size) for size in self.model.sizes[name, document]]
        cache = {field: sum(size[field] for size in sizes) / len(sizes) for field in sizes[0]} if sizes else None
        return {"cache": cache, "versions": sorted(self.model.versions[name, document])}

    def _outputs(self, name: str, results: dict[str, Any]) -> Iterator[tuple[int, dict[str, Any]]]:
        samples: dict[int, dict[str, Any]] = defaultdict(dict)
        for sample in results["samples"][name]:
            samples[sample["doc_id"]][sample["filter"]] = sample
        metrics = _metrics(self.loaded[name])
        for document, by_filter in samples.items():
            numbers: list[float] = []
            for metric in metrics:
                value = by_filter[metric["filter"]].get(metric["name"])
                if metric["aggregate"] not in AGGREGATES:
                    value = results["results"][name].get(f"{metric['name']},{metric['filter']}")
                elif metric["aggregate"] == RULER_MEAN and value == -1:  # the document has another length
                    value = None
                numbers += map(float, (0, 0) if value is None else value if isinstance(value, tuple) else (value, 1))
            yield document, {"answer": _answer(next(iter(by_filter.values()))), "metrics": numbers}
