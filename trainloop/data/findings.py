"""What a user must know about how a data set was read. The log and `trainloop check` both give it."""

from dataclasses import dataclass, field

from trainloop.data.columns import advice_for
from trainloop.data.encoding import Statistics
from trainloop.data.io.folders import Listing
from trainloop.errors import abridge

MOST_LOST_LABELS = 0.05  # the share that --ctx-len may cost without a warning of its own
MAX_LISTED = 20


@dataclass
class Findings:
    facts: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def collect_findings(listing: Listing, statistics: Statistics) -> Findings:
    findings = Findings(warnings=list(listing.warnings))
    if len(listing.files) > 1 or listing.passed_over:
        findings.facts.append(f"files read: {abridge((file.name for file in listing.files), MAX_LISTED)}")
    if listing.passed_over:
        findings.facts.append(f"passed over: {abridge(listing.passed_over, MAX_LISTED)}")
    findings.warnings += [f"in {listing.files[file].name}, {remark}" for file, remark in statistics.remarks]

    if statistics.images:
        findings.facts.append(f"images: {statistics.images:,}")
    if harmless := [repr(column) for column in statistics.unused if not advice_for(column)]:
        findings.facts.append(f"columns not used: {abridge(harmless, 10 * MAX_LISTED)}")
    for column, count in statistics.unused.items():
        if advice := advice_for(column):
            findings.warnings.append(f"the column {column!r} is not used in {count} rows. {advice.rstrip('.')}")

    findings.warnings += [f"{count} rows {note}" for note, count in statistics.notes.items()]
    findings.warnings += [f"{count} dropped because {reason}" for reason, count in statistics.dropped.items()]
    lost_share = statistics.lost_labels / max(1, statistics.labels + statistics.lost_labels)
    if lost_share > MOST_LOST_LABELS:
        findings.warnings.append(
            f"{lost_share:.0%} of the labels lie beyond --ctx-len and are lost. Raise it or, for plain text and "
            "chats of many turns, use --long-rows split"
        )
    return findings
