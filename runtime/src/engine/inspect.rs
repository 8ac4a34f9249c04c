//! Runs given tokens through the serving plans, and keeps what the model computed on the way.

use bytemuck::cast_slice;
use laguna_compiler::plan::{Family, Output};
use laguna_compiler::step::DECODE_ROWS;
use laguna_compiler::tensors::Role;

use super::cache::Pages;
use super::runner::Segment;
use super::{Engine, PerRow, Sampling};
use crate::LoadError;

/// What a model computed for a run of tokens. Matrices are row-major.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Inspection {
    /// `[tokens, vocabulary]`. Row `t` predicts token `t + 1`.
    pub logits: Vec<f32>,
    /// For each sparse layer, `[tokens, top-k]`: the routed experts, in ascending order.
    pub experts: Vec<Vec<u32>>,
    /// For the embedding and then each layer's output, `[tokens, hidden]`, never normed.
    pub hidden_states: Vec<Vec<f32>>,
    /// For each place asked for, `[block, vocabulary]`: the drafter's logits.
    pub draft_logits: Vec<Vec<f32>>,
}

impl Engine {
    /// Runs `tokens` in chunks, as a prompt would be. For each `c` of `draft_at` it also runs the
    /// drafter, with the first `c` tokens as its context and token `c` as its anchor.
    ///
    /// The engine must be idle, and built with [`Settings::inspect`](super::Settings::inspect).
    pub async fn inspect(
        &mut self,
        tokens: &[u32],
        draft_at: &[usize],
    ) -> Result<Inspection, LoadError> {
        self.check_inspection(tokens, draft_at).map_err(LoadError)?;
        self.finish_copies().await?;
        let mut pages =
            self.scheduler.cache.open_empty().expect("an idle engine has a free page table");
        let inspection = self.inspect_in(&mut pages, tokens, draft_at).await;
        self.scheduler.cache.close(pages);
        inspection
    }

    fn check_inspection(&self, tokens: &[u32], draft_at: &[usize]) -> Result<(), String> {
        if !self.is_idle() || !self.runner.outputs().contains(&Output::Logits) {
            return Err("inspecting needs an idle engine that was set up for it".into());
        }
        self.limits.check_tokens(tokens).map_err(|error| error.to_string())?;
        let mut positions = tokens.len();
        if let Some(&last) = draft_at.iter().max() {
            let block = self.block.ok_or("--draft-at needs a drafter: pass --draft")?;
            if last >= tokens.len() {
                return Err(format!(
                    "--draft-at {last} has no anchor: there are {} tokens",
                    tokens.len()
                ));
            }
            if !self
                .runner
                .shapes(Role::Drafter, Family::Decode)
                .any(|shape| shape.rows as usize >= block.size)
            {
                return Err(format!(
                    "the drafter's block of {} rows is larger than any of its plans",
                    block.size
                ));
            }
            positions = positions.max(last + block.size);
        }
        if positions > self.limits.max_model_len {
            return Err(format!(
                "this needs {positions} positions, but the context has {}",
                self.limits.max_model_len
            ));
        }
        Ok(())
    }

    async fn inspect_in(
        &mut self,
        pages: &mut Pages,
        tokens: &[u32],
        draft_at: &[usize],
    ) -> Result<Inspection, LoadError> {
        let wanted = self.runner.outputs();
        let mut collected = vec![Vec::<u32>::new(); wanted.len()];
        let mut draft_logits = vec![Vec::new(); draft_at.len()];
        let mut position = 0;
        while position < tokens.len() {
            for (index, _) in draft_at.iter().enumerate().filter(|&(_, &at)| at == position) {
                let block = self
                    .block
                    .map_or(PerRow::new(), |block| block.tokens(tokens[position], block.size - 1));
                let logits =
                    self.pass(Role::Drafter, pages, position, block, &[Output::Logits]).await?;
                draft_logits[index] = cast_slice(&logits[0]).to_vec();
            }
            // A chunk ends where the drafter is to run, while the cache holds just its context.
            let stops = draft_at.iter().copied().filter(|&at| at > position);
            let pending = stops.fold(tokens.len(), usize::min) - position;
            let end = position + self.scheduler.segment(pending);
            let read = self
                .pass(Role::Target, pages, position, tokens[position..end].into(), &wanted)
                .await?;
            collected.iter_mut().zip(read).for_each(|(all, more)| all.extend(more));
            self.scheduler.cache.slide(pages, end);
            position = end;
        }

        let mut inspection = Inspection { draft_logits, ..Inspection::default() };
        for (output, words) in wanted.into_iter().zip(collected) {
            match output {
                Output::Logits => inspection.logits = bytemuck::cast_vec(words),
                Output::Hidden(_) => inspection.hidden_states.push(bytemuck::cast_vec(words)),
                Output::Routing { top_k, .. } => {
                    let mut experts = Vec::new();
                    for row in words.chunks(words.len() / tokens.len()) {
                        let start = experts.len();
                        experts.extend_from_slice(&row[..top_k as usize]);
                        experts[start..].sort_unstable();
                    }
                    inspection.experts.push(experts);
                }
                Output::Tokens
                | Output::Scores
                | Output::GatheredTokens
                | Output::GatheredScores => {}
            }
        }
        Ok(inspection)
    }

    /// One segment through one model. Gives all rows of each of `wanted`, without padding.
    async fn pass(
        &mut self,
        role: Role,
        pages: &mut Pages,
        position: usize,
        tokens: PerRow<u32>,
        wanted: &[Output],
    ) -> Result<Vec<Vec<u32>>, LoadError> {
        let (rows, cache) = (tokens.len(), &mut self.scheduler.cache);
        assert!(cache.grow_at_once(pages, position + rows), "the cache holds any one sequence");
        let is_long = role == Role::Target && rows > DECODE_ROWS as usize;
        let shape = self.runner.shape_for(
            role,
            if is_long { Family::Prefill } else { Family::Decode },
            rows,
        );
        let segment = Segment::new(pages, position, tokens, rows, Sampling::GREEDY);
        let read = self.runner.run(shape, &[segment], cache, wanted).await?;
        Ok(read.iter().map(|output| output.rows().flatten().copied().collect()).collect())
    }
}
