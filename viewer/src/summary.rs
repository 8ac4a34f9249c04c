//! One request's story in plain words. Its figures are written as in the server's log.

use laguna_chat::Section;
use laguna_runtime::trace::{Ending, Obstacle};

use crate::recording::{Activity, Request, Tally};
use crate::words::{counted, duration, number, percent};

/// Below this acceptance length, drafts cost more than they give on most devices.
const POOR_ACCEPTANCE: f64 = 1.5;

pub(crate) struct Summary {
    /// From its arrival, or its first known step, to its end or the newest step.
    pub(crate) seconds: f64,
    /// Longest first.
    pub(crate) times: Vec<(Activity, f64)>,
    pub(crate) cause: String,
    pub(crate) facts: Vec<String>,
}

/// To follow "time went to".
pub(crate) fn doing(activity: Activity) -> String {
    match activity {
        Activity::Queued(Some(Obstacle::Slot)) => "waiting in the queue for a free slot",
        Activity::Queued(Some(Obstacle::Cache)) => "waiting in the queue for room in the cache",
        Activity::Queued(Some(Obstacle::Prefix)) => "waiting in the queue for a shared prefix",
        Activity::Queued(Some(Obstacle::Copy)) => "waiting for its prefix to be copied back",
        Activity::Queued(_) => "waiting in the queue",
        Activity::Preempted => "waiting after it was preempted",
        Activity::BehindPrefill(other) => return format!("waiting for the prefill of #{other}"),
        Activity::BehindDecode => "waiting for others' decode",
        Activity::Prefill => "its own prefill",
        Activity::Decode => "its own decode",
        Activity::Host => "tracing, and work between steps",
        Activity::Unknown => "steps that are not in the recording",
    }
    .to_owned()
}

impl Summary {
    pub(crate) fn of(request: &Request) -> Self {
        let told = request.story.time().map_or(0.0, |time| time.end - time.start);
        let seconds = request.last_token.filter(|_| request.finish.is_some()).unwrap_or(told);
        let spent = request.story.spent.iter().map(|(&activity, &seconds)| (activity, seconds));
        let mut times: Vec<_> = spent.filter(|&(_, seconds)| seconds > 0.0).collect();
        times.sort_by(|a, b| b.1.total_cmp(&a.1));
        let facts = [Some(pace(request, seconds)), Some(prompt(request)), drafts(request)];
        Self {
            seconds,
            cause: cause(request, &times),
            times,
            facts: facts.into_iter().flatten().collect(),
        }
    }

    /// One of its times.
    pub(crate) fn line(&self, (activity, seconds): (Activity, f64)) -> String {
        let share = percent(seconds / self.seconds.max(f64::MIN_POSITIVE));
        format!("{} ({share}): {}", duration(seconds), doing(activity))
    }
}

/// Waits of one kind count together, though they were for several things.
fn cause(request: &Request, times: &[(Activity, f64)]) -> String {
    let of_kind = |activity: Activity| {
        let is_alike = move |it: &&(Activity, f64)| {
            std::mem::discriminant(&it.0) == std::mem::discriminant(&activity)
        };
        times.iter().filter(is_alike)
    };
    let total = |activity| of_kind(activity).map(|(_, seconds)| seconds).sum::<f64>();
    let largest =
        times.iter().rev().map(|&(it, _)| it).max_by(|&a, &b| total(a).total_cmp(&total(b)));
    let Some(largest) = largest else { return "No time has passed for it yet.".to_owned() };
    let share = percent(total(largest) / times.iter().map(|(_, seconds)| seconds).sum::<f64>());
    let (sums, others) = (request.turns.sums(), of_kind(largest).count() - 1);
    let detail = match largest {
        Activity::Queued(_) if others > 0 => ", among other things".to_owned(),
        Activity::BehindPrefill(_) if others > 0 => format!(" and of {}", counted(others, "other")),
        Activity::Decode if 2.0 * request.acceptance.cut_turns as f64 > sums.turns => {
            ", in which its format cut the drafts short".to_owned()
        }
        Activity::Decode if sums.acceptance_length().is_some_and(|it| it < POOR_ACCEPTANCE) => {
            ", in which drafts were seldom right".to_owned()
        }
        _ => String::new(),
    };
    format!("{share} of its time went to {}{detail}.", doing(largest))
}

fn pace(request: &Request, seconds: f64) -> String {
    let outcome = match request.finish {
        Some(Ending::Length) => "It reached its limit after",
        Some(Ending::NotFinite | Ending::Other) => "It failed after",
        Some(Ending::Stop) => "It ended after",
        None if request.is_closed => "It was cancelled, or met a stop string, after",
        None => "So far it has taken",
    };
    let at_least = if request.has_arrival { "" } else { " at least" };
    let mut text = format!("{outcome}{at_least} {}", duration(seconds));
    text += &format!(", and generated {}", request.text.generated());
    match request.first_token {
        Some(seconds) => text += &format!("; first token in {seconds:.2} s"),
        None if request.text.generated() > 0 => text += "; first token after an unknown time",
        None => {}
    }
    if let Some(speed) = request.turns.speed(usize::MAX) {
        text += &format!(", then {speed:.1} tok/s");
    }
    text + if request.has_arrival { "." } else { ". Its id and its wait in the queue are unknown." }
}

fn prompt(request: &Request) -> String {
    let Some(length) = request.prompt_length else { return "Its prompt is unknown.".to_owned() };
    let tiers = request.restored.map(|it| it.to_string()).unwrap_or_default();
    let cached = match (request.cached, &request.parting) {
        (Some(cached), Some([old, new])) => {
            format!(
                ", the first {cached} cached{tiers}. It left the cached prefix between “…{old}” and “{new}…”."
            )
        }
        (Some(0), _) => ", none of them cached.".to_owned(),
        (Some(cached), _) => format!(", the first {cached} cached{tiers}."),
        (None, _) => "; how many were cached is unknown.".to_owned(),
    };
    format!("Its prompt has {}{cached}", counted(length, "token"))
}

fn drafts(request: &Request) -> Option<String> {
    let (sums, acceptance) = (request.turns.sums(), &request.acceptance);
    let mut sentences = Vec::new();
    if let Some(length) = sums.acceptance_length() {
        let kinds = Section::ALL.into_iter().zip(acceptance.sections).filter_map(|(kind, sums)| {
            Some(format!("{} {}", kind.name(), number(sums.acceptance_length()?)))
        });
        let sources = [("the drafter", acceptance.drafter), ("look-up", acceptance.look_up)];
        let sources = sources.into_iter().filter(|(_, tally)| tally.verified > 0);
        let sources = sources.map(|(name, Tally { verified, accepted })| {
            format!("{accepted} of {verified} from {name}")
        });
        let [kinds, sources] =
            [kinds.collect::<Vec<_>>(), sources.collect()].map(|it| it.join(", "));
        sentences.push(format!(
            "It had acceptance length {length:.2} ({kinds}). Right drafts: {sources}."
        ));
    }
    if acceptance.cut_turns > 0 {
        let turns = counted(sums.turns as usize, "step");
        sentences.push(format!(
            "Its format cut the drafts short in {} of {turns}.",
            acceptance.cut_turns
        ));
    }
    (!sentences.is_empty()).then(|| sentences.join(" "))
}
