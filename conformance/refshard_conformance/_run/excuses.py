"""Whether a failure is a known one. An entry excuses its own defect, and no other."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from refshard_backends._protocol.library import LibraryCall
from refshard_conformance._case.case import Case
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._case.ids import parse_id
from refshard_conformance._expect.expectation import Expectation, expect, values_of
from refshard_conformance._generate.family import Target
from refshard_conformance._judge.controls import CONTROLS, replicated
from refshard_conformance._judge.known import KnownFailure
from refshard_conformance._judge.records import Record, key_of, nearest_records
from refshard_conformance._judge.verdict import Outcome, names_its_cause
from refshard_conformance._run.calls import RemoteLibrary, is_call_id
from refshard_conformance._run.opinions import second_opinion, valid_case
from refshard_conformance._shrink import edits
from refshard_conformance._shrink.shrinker import Shrinker, input_holding
from refshard_conformance._workers.session import Session

_MOST_CUTS = 40  # runs spent on cutting one failure down
_CARRIERS = ("reshard", "with_sharding_constraint", "shard_map", "pmap", "vjp")

# Whether each case that an entry spares has failed in a session. It is run once.
_SPARED: WeakKeyDictionary[Session, dict[str, bool]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Excuse:
    """The entry that explains a failure. ``by_record`` says that a record has this failure."""

    name: str
    by_record: bool = False


def _ops_named(entry: KnownFailure) -> set[str]:
    """The words of an entry's features, among which are the ops at fault."""
    features = (one for each in entry.features for one in each.split("|"))
    return {word for feature in features for word in feature.split(":")}


def _fits_one_step(entry: KnownFailure, expectation: Expectation) -> bool:
    """Whether the entry fits with each op's traits taken from a single step that has that op."""
    traits: dict[str, list[set[str]]] = {}
    for notes in expectation.steps:
        own = {each for each in notes.features if each.startswith(f"{notes.op}:")}
        traits.setdefault(notes.op, []).append(own)
    return all(
        any(entry.fits(expectation.features.difference(*steps) | own) for own in steps)
        for steps in traits.values()
    )


def has_several_ops(case: Case) -> bool:
    """Whether more than one step computes, so that a failure must be cut down to be excused."""
    return sum(step.op not in _CARRIERS for step in case.outline.all_steps()) > 1


class Excuses:
    """Holds failures to the nearest records, and where those are silent, to patterns."""

    def __init__(
        self, session: Session, known: Sequence[KnownFailure], records: Sequence[Record]
    ) -> None:
        self._session, self._known, self._records = session, known, records

    def _seen(self, case: Case) -> tuple[list[Record], list[tuple[str, str] | None]]:
        """The nearest records, and what those that cover the case say of it."""
        records, key = nearest_records(self._session.description, self._records), key_of(case)
        return records, [record.seen[key] for record in records if key in record.seen]

    def recorded(self, expectation: Expectation, outcome: Outcome) -> Excuse | None:
        """The excuse of a record that has this very failure. Nothing is run."""
        if outcome.verdict.is_failure:
            for name, digest in filter(None, self._seen(expectation.case)[1]):
                if entry := self._as_recorded(name, digest, expectation, outcome):
                    return Excuse(entry.name, by_record=True)
        return None

    def find(
        self, expectation: Expectation, outcome: Outcome, *, is_shrunk: bool = False
    ) -> Excuse | None:
        """``is_shrunk`` says that no step of the case can go, which spares cutting it down."""
        if not outcome.verdict.is_failure:
            return None
        if excuse := self.recorded(expectation, outcome):
            return excuse
        records, seen = self._seen(expectation.case)
        # Between two releases that differ on a case, a third may differ from both.
        settled = len(seen) == len(records) and len(set(seen)) == 1
        closed = {name for record in records for name in record.entries} if settled else set()
        entries = [each for each in self._known if each.schema == 1 or each.name not in closed]
        entry = self._by_pattern(entries, expectation, outcome, is_shrunk)
        return Excuse(entry.name) if entry else None

    def find_for_call(
        self, call: LibraryCall, outcome: Outcome, *, is_shrunk: bool = False
    ) -> Excuse | None:
        """Unless the failure names its cause, the entry must fit what shrinking leaves too."""
        backend = self._session.description
        fitting = [each for each in self._known if each.describes(call.features, outcome, backend)]
        own = [each for each in fitting if each.witness == call.id]
        if not own and not names_its_cause(outcome) and any(e.schema > 1 for e in fitting):
            if not is_shrunk:
                library, seconds = RemoteLibrary(self._session), self._session.launch.timeout
                call, outcome, _ = library.shrunk(call, outcome, seconds)
            has_spread = self._has_spread(call.features)
            fitting = [
                each
                for each in fitting
                if each.schema == 1
                or (each.describes(call.features, outcome, backend) and not has_spread)
            ]
        return next((Excuse(each.name) for each in own + fitting), None)

    def _as_recorded(
        self, name: str, digest: str, expectation: Expectation, outcome: Outcome
    ) -> KnownFailure | None:
        backend = self._session.description
        for entry in self._known:
            if entry.schema > 1 and name in (entry.name, *entry.former_names):
                same = entry.holds_for(backend) and digest == outcome.digest
                if same and (digest or entry.matches(expectation, outcome, backend)):
                    return entry
        return None

    def matching(
        self, entries: Sequence[KnownFailure], expectation: Expectation, outcome: Outcome
    ) -> list[KnownFailure]:
        """The entries whose patterns fit the case as a whole, its own first. Nothing is run."""
        backend = self._session.description
        found = [each for each in entries if each.matches(expectation, outcome, backend)]
        return sorted(found, key=lambda each: each.witness != expectation.case.id)

    def _by_pattern(
        self,
        entries: Sequence[KnownFailure],
        expectation: Expectation,
        outcome: Outcome,
        is_shrunk: bool,
    ) -> KnownFailure | None:
        cut = (expectation, outcome) if is_shrunk else None
        for entry in self.matching(entries, expectation, outcome):
            # A message from the backend tells defects apart. A wrong value or a signal does not.
            evident = entry.witness == expectation.case.id or names_its_cause(outcome)
            if entry.schema > 1 and not evident:
                if expectation.case.question.calls > 1:
                    return self._call_by_call(expectation)
                cut = cut or self._cut_down(expectation, outcome)
                if not self._is_cause(entry, expectation, *cut):
                    continue
            if not entry.control or self._control_passes(entry, expectation):
                return entry
        return None

    def _call_by_call(self, expectation: Expectation) -> KnownFailure | None:
        """For a function that is called several times: some call fails alone, and none anew."""
        case, names = expectation.case, []
        for alone in filter(
            None, (self._valid(case.only_calls(n)) for n in range(case.question.calls))
        ):
            outcome = self._session.run(alone)
            if outcome.verdict.is_failure:
                if not (excuse := self.find(alone, outcome)):
                    return None
                names.append(excuse.name)
        return next((entry for entry in self._known if entry.name in names), None)

    def _is_cause(
        self, entry: KnownFailure, whole: Expectation, cut: Expectation, outcome: Outcome
    ) -> bool:
        return (
            entry.matches(cut, outcome, self._session.description)
            and _fits_one_step(entry, cut)
            and not self._has_spread(cut.features)
            and not self._fails_replicated(cut, outcome)
            and self._rest_passes(entry, whole)
        )

    def _valid(self, case: Case) -> Expectation | None:
        return valid_case(case, self._session.description)

    def _cut_down(self, expectation: Expectation, outcome: Outcome) -> tuple[Expectation, Outcome]:
        """The fewest steps that still fail in the same way, and how they do."""
        if not has_several_ops(expectation.case):
            return expectation, outcome
        shrinker = Shrinker(expectation, self._valid)
        while shrinker.runs < _MOST_CUTS and (smaller := shrinker.propose()):
            tried = self._session.run(smaller)
            if (tried.verdict, tried.signature) == (outcome.verdict, outcome.signature):
                shrinker.accept(smaller)
                outcome = tried
                if not has_several_ops(smaller.case):
                    break
        return shrinker.best, outcome

    def _has_spread(self, features: Collection[str]) -> bool:
        """Whether a case fails that is spared by any defect to which these features expose."""
        backend, failed = self._session.description, _SPARED.setdefault(self._session, {})
        near = (each for each in self._known if each.holds_for(backend) and each.fits(features))
        for case_id in (each for entry in near for each in entry.spares):
            if case_id not in failed:
                failed[case_id] = self._fails(case_id)
            if failed[case_id]:
                return True
        return False

    def _fails(self, case_id: str) -> bool:
        if is_call_id(case_id):
            return RemoteLibrary(self._session).judge(case_id).verdict.is_failure
        case = self._valid(parse_id(case_id))
        return bool(case and self._session.run(case).verdict.is_failure)

    def _fails_replicated(self, expectation: Expectation, outcome: Outcome) -> bool:
        """Whether it fails alike on the same devices with nothing split."""
        case = replicated(expectation.case)
        control = case and self._valid(case)
        return bool(control and self._session.run(control).signature == outcome.signature)

    def _without_trigger(self, entry: KnownFailure, whole: Expectation) -> Iterator[Case]:
        """The case with an input in place of each step in turn that has an op of the entry's."""
        case, ops = whole.case, _ops_named(entry).difference(_CARRIERS)
        guilty = {notes.path[0] for notes in whole.steps if notes.op in ops and notes.path}
        values = values_of(case, Target.of(self._session.description).processes)
        flow = edits.Flow.of_case(case)
        # To replace a result that nothing uses would give the same case, and so never end.
        used = {*flow.results, *(arg for step in flow.steps for arg in step.args)}
        for at, (_, results) in enumerate(flow.numbered()):
            for number in sorted(used.intersection(results)) if at in guilty else ():
                if value := values[number]:
                    yield edits.with_input_for(case, number, input_holding(value.value))

    def _rest_passes(self, entry: KnownFailure, whole: Expectation) -> bool:
        """Whether nothing new fails once the steps at fault are given their right results."""
        if not has_several_ops(whole.case) or whole.refusal:
            return True
        rests = filter(None, map(self._valid, self._without_trigger(entry, whole)))
        return all(map(self._nothing_new, rests))

    def _control_passes(self, entry: KnownFailure, expectation: Expectation) -> bool:
        case = CONTROLS[entry.control](expectation.case)
        with contextlib.suppress(InvalidCase):
            processes = Target.of(self._session.description).processes
            return case != expectation.case and self._nothing_new(expect(case, processes))
        return True

    def _nothing_new(self, control: Expectation) -> bool:
        session = self._session
        outcome = second_opinion(session, control, session.run(control), self._known)
        return not outcome.verdict.is_failure or self.find(control, outcome) is not None
