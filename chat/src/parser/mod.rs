//! Splits what Laguna writes into reasoning, content and tool calls (the `poolside_v1` format).
//!
//! ```text
//! turn = [ reasoning "</think>" ] { text | call }
//! call = head { pair } ws "</tool_call>"
//! head = "<tool_call>" ws name ws        only if "<arg_key>" or "</tool_call>" comes next
//! pair = ws "<arg_key>" key "</arg_key>" ws "<arg_value>" value "</arg_value>"
//! ```
//!
//! Text passes three stages: `reasoning` takes the think block off, the request's stop strings are
//! looked for in the rest, and `answer` finds the calls. Each holds back just what it cannot decide
//! yet, so the result does not depend on how the text was cut into pieces.
//!
//! `head`, `call` and `slipped_end` also take slips in that markup, but only where the names are
//! those of an offered tool and its keys.

mod ahead;
mod answer;
mod call;
mod head;
mod json_call;
mod markup;
mod piece;
mod python_literal;
mod quoting;
mod reasoning;
mod schema;
mod section;
#[cfg(test)]
mod slip_tests;
mod slipped_end;
mod stages;
mod tags;
#[cfg(test)]
mod tests;
mod tools;
mod turn;
mod value;
mod value_end;

pub use markup::{Close, Markup};
pub use piece::Piece;
pub(crate) use schema::Types;
pub use section::{Section, SectionReader};
pub(crate) use stages::{Halt, Parser};
pub(crate) use tags::{CALL, CALL_END, KEY, KEY_END, THINK, THINK_END, VALUE, VALUE_END};
pub(crate) use tags::{SPACE, element_gap, is_name_byte, leaves_think_open};
pub(crate) use tools::Access;
pub use tools::Schemas;
pub use turn::{Call, Turn};
