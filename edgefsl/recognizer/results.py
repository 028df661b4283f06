"""The results of matching, detection and enrollment."""

from dataclasses import dataclass, field
from typing import Literal, get_args

from edgefsl.imaging.geometry import Box

# In order of precedence: a report has the first verdict that applies.
Verdict = Literal[
    "looks-like",
    "looks-like-background",
    "doubtful-shots",
    "mixed-take",
    "partly-empty",
    "few-views",
    "short-take",
    "overlaps",
    "similar-scene",
    "unverified",
    "good",
]

_ADVICE_TEMPLATES: dict[Verdict, str] = {
    "looks-like": "looks like class '{looks_like}'. Add shots of both that show how they differ.",
    "looks-like-background": "looks like the background. Bring it closer, limit the view with --zone, or use "
    "detection.",
    "doubtful-shots": "many of these shots have a warning. Delete those, and enroll better ones.",
    "mixed-take": "the take shows two different things, and both were enrolled. If one is not the object, delete the "
    "class and enroll it from a take that shows the object throughout.",
    "partly-empty": "much of the take did not show the object, and those frames were dropped. Enroll the empty scene "
    "as background if you have not, and keep the object in view when you add shots.",
    "few-views": "too few distinct views. Enroll it again, for longer, and turn it and move it about.",
    "short-take": "the take was too short to show the object from enough sides. Enroll it again, for several seconds.",
    "overlaps": "some of these shots would have been labeled '{looks_like}', so similar objects will get a label too. "
    "Add shots of both, and enroll similar objects as classes or as background.",
    "similar-scene": "the object differs from class '{looks_like}', but the whole frames look alike. Use detection, or "
    "limit the view with --zone.",
    "unverified": "unverified: no other class or background shot has a similar object or scene, so nothing shows that "
    "it rejects other objects. Enroll similar objects, as classes or as background.",
    "good": "good.",
}


def select_verdict(*verdicts: Verdict) -> Verdict:
    """Return the one of `verdicts` with the highest precedence."""
    return min(verdicts, key=get_args(Verdict).index)


@dataclass(frozen=True)
class Match:
    label: str | None  # None means unknown
    nearest: str | None  # the nearest class, even when unknown; None for an empty gallery
    score: float  # the open-set score, from 0 to 1; higher is more similar
    threshold: float  # the minimum score for a label
    zone: str | None = None  # the name of the matched zone; None for the whole image
    # With `top_k`: the nearest classes in order, each with its cosine similarity, from -1 to 1.
    candidates: list[tuple[str, float]] = field(default_factory=list, hash=False)


@dataclass(frozen=True)
class Detection:
    box: Box  # in the pixels of the image
    label: str | None  # None means an object that is not enrolled
    nearest: str | None  # the nearest class, even when unknown; None for a gallery without classes
    score: float  # from 0 to 1: the confidence that `box` holds an object of the class `nearest`


@dataclass(frozen=True)
class ShotWarning:
    """A shot that was enrolled, but may be worth deleting."""

    shot: int  # its id in the gallery
    origin: str
    reason: str  # the predicate of a sentence about the shot, such as "is blurred"


@dataclass(frozen=True)
class EnrollReport:
    name: str | None  # None for the background
    added: int  # the number of new shots
    shots: int  # the number of shots in the class, including the new ones
    distinct_views: int  # among all shots of the class
    verdict: Verdict
    looks_like: str | None = None  # the other class, for the verdicts "looks-like", "overlaps" and "similar-scene"
    doubts: tuple[ShotWarning, ...] = ()

    @property
    def advice(self) -> str:
        """The cause of the verdict and the next step, for display."""
        if self.verdict == "looks-like" and self.name is None:
            return f"looks like class '{self.looks_like}', which will now be named less often. Was it in view?"
        return _ADVICE_TEMPLATES[self.verdict].format(looks_like=self.looks_like)
