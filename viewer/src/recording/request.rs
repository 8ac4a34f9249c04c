//! All that the recording knows of one request. What a trace does not tell stays `None`.

use laguna_chat::visible;
use laguna_runtime::trace::{Change, Ending, History, Obstacle, Piece, Restored, Stage, State};

use super::step::{RecordedStep, believable};
use super::steps::Steps;
use super::story::{Activity, Story};
use super::text::Text;
use super::totals::Acceptance;
use super::turns::Turns;

/// A request whose end is not told counts as cancelled after this many steps without it.
const ABSENT_STEPS: usize = 32;
/// The tokens that are quoted on each side of the end of the cached prefix.
const QUOTED_TOKENS: usize = 10;

#[derive(Default)]
pub(crate) struct Request {
    pub(crate) id: u64,
    /// Such as `chatcmpl-…`.
    pub(crate) reply_id: Option<String>,
    pub(crate) text: Text,
    pub(crate) story: Story,
    pub(crate) turns: Turns,
    pub(crate) acceptance: Acceptance,
    /// The steps from its arrival to its end, or to the newest.
    pub(crate) first_step: usize,
    pub(crate) last_step: usize,
    pub(crate) finish: Option<Ending>,
    pub(crate) is_closed: bool,
    pub(crate) has_arrival: bool,
    pub(crate) prompt_length: Option<usize>,
    pub(crate) cached: Option<usize>,
    pub(crate) restored: Option<Restored>,
    /// The prompt's text before and after the end of the cached prefix.
    pub(crate) parting: Option<[String; 2]>,
    /// Seconds from its arrival to its first token, and to its last.
    pub(crate) first_token: Option<f64>,
    pub(crate) last_token: Option<f64>,
    pub(super) counted_bytes: usize,
    /// Absent while it runs.
    wait: Option<Activity>,
    /// It was waiting for copies until the next step, though no step may have seen it do so.
    has_just_been_restored: bool,
    /// The first step that its story lacks.
    next_step: usize,
}

impl Request {
    pub(super) fn new(id: u64, step: usize) -> Self {
        Self { id, first_step: step, last_step: step, next_step: step, ..Self::default() }
    }

    /// Its number, and enough of its reply's id to tell it from others.
    pub(crate) fn name(&self) -> String {
        match &self.reply_id {
            Some(id) => {
                format!(
                    "#{}  …{}",
                    self.id,
                    &id[id.floor_char_boundary(id.len().saturating_sub(5))..]
                )
            }
            None => format!("#{}", self.id),
        }
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.finish.is_some() || self.is_closed
    }

    pub(crate) fn runs_at(&self, step: usize) -> bool {
        let patience = if self.has_ended() { 0 } else { ABSENT_STEPS };
        (self.first_step..=self.last_step + patience).contains(&step)
    }

    pub(super) fn change(&mut self, change: Change, steps: &Steps) {
        let wait = match change.state {
            State::Queued => Some(Activity::Queued(change.awaits)),
            State::Preempted => Some(Activity::Preempted),
            State::Other => Some(Activity::Unknown),
            State::Running | State::Closed => None,
        };
        if let Some(arrival) = change.arrival {
            self.reply_id = arrival.id.map(|id| visible(&id).to_string());
            self.prompt_length = Some(arrival.prompt_length as usize);
            if self.story.spans.is_empty() {
                // The engine first hears of it after the step during which it came.
                let time = believable(arrival.time);
                self.story.begin_at(time);
                (self.first_step, self.next_step) = (steps.at(time), steps.at(time));
                (self.wait, self.has_arrival) = (wait, true);
            }
        }
        self.is_closed |= change.state == State::Closed;
        if !self.is_closed {
            self.follow(steps);
        }
        self.has_just_been_restored = change.restored.is_some() && self.cached.is_none();
        self.restored = change.restored.or(self.restored);
        (self.wait, self.cached) = (wait, change.cached.map(|it| it as usize).or(self.cached));
    }

    pub(super) fn recall(&mut self, history: &History, step: usize, vocabulary: &[Piece]) {
        self.text.recall(history, step, vocabulary);
        self.prompt_length = Some(history.prompt_length as usize);
        let quote = |tokens: &[u32]| {
            let pieces = tokens.iter().filter_map(|&token| vocabulary.get(token as usize));
            let bytes: Vec<u8> = pieces.flat_map(Piece::as_bytes).copied().collect();
            visible(&String::from_utf8_lossy(&bytes).replace('\n', "↵")).to_string()
        };
        let prompt = history.tokens.get(..history.prompt_length as usize).unwrap_or_default();
        let halves = self.cached.filter(|&it| it > 0).and_then(|it| prompt.split_at_checked(it));
        self.parting = halves.map(|(old, new)| {
            [&old[old.len().saturating_sub(QUOTED_TOKENS)..], &new[..new.len().min(QUOTED_TOKENS)]]
                .map(quote)
        });
    }

    /// Accounts for the steps that it has not yet.
    pub(super) fn follow(&mut self, steps: &Steps) {
        let numbers = self.next_step.max(steps.numbers().start)..steps.numbers().end;
        for step in numbers.filter_map(|number| steps.get(number)) {
            self.story.begin_at(step.time.start);
            if step.follows_gap || step.number != self.next_step {
                self.story.extend(step.time.start, Activity::Unknown, f64::MAX);
            }
            if std::mem::take(&mut self.has_just_been_restored) {
                self.story.extend(
                    step.time.start,
                    Activity::Queued(Some(Obstacle::Copy)),
                    f64::MAX,
                );
            }
            let seconds = if self.wait.is_some() { f64::MAX } else { step.seconds.total().into() };
            self.story.extend(step.time.end, self.activity(step), seconds);
            (self.last_step, self.next_step) = (step.number, step.number + 1);
            let Some(part) = step.part(self.id) else { continue };
            self.turns.push(step, part, steps);
            self.acceptance.add(part);
            if part.event.emitted > 0 && self.prompt_length == Some(part.first_position()) {
                self.first_token = part.event.elapsed;
            }
            (self.last_token, self.finish) = (part.event.elapsed, part.event.finish);
        }
    }

    fn activity(&self, step: &RecordedStep) -> Activity {
        if let Some(part) = step.part(self.id) {
            // The last few tokens of a prompt go through a decode step.
            let is_in_prompt = self.prompt_length > Some(part.event.position as usize);
            let is_prefill = step.stage == Stage::Prefill || is_in_prompt;
            return if is_prefill { Activity::Prefill } else { Activity::Decode };
        }
        let largest = step.parts.iter().max_by_key(|part| part.event.rows);
        self.wait.unwrap_or(match largest {
            Some(part) if step.stage == Stage::Prefill => {
                Activity::BehindPrefill(part.event.request)
            }
            _ => Activity::BehindDecode,
        })
    }

    /// The bytes that it has gained since this was last asked.
    pub(super) fn growth(&mut self) -> usize {
        let spans = self.story.spans.capacity() * size_of::<super::Span>();
        let bytes = size_of::<Self>() + self.text.bytes() + self.turns.bytes() + spans;
        bytes - std::mem::replace(&mut self.counted_bytes, bytes)
    }
}
