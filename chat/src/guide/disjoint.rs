//! Whether no value can fit two branches of a `oneOf`. Only then does it mean what `anyOf` does.

use serde_json::Value;

use super::forms::{Expansion, Form, as_list, list};
use super::schema::Keywords;
use crate::parser::Types;

/// How far into objects a property that tells them apart is looked for.
const MAX_NESTING: usize = 3;

/// Whether there is a `oneOf` among `keywords` that cannot be shown to have disjoint branches.
/// `steps` adds up the work for all of `root`.
pub(super) fn overlaps(keywords: &Keywords, root: &Value, steps: &mut usize) -> bool {
    let (mut earlier, work) = (Vec::new(), &mut Expansion::new(root, steps));
    list(keywords, "oneOf").any(|branch| {
        let Ok(mut forms) = work.forms(&[branch]) else { return true };
        // What stands beside the `oneOf` holds in every branch.
        forms.iter_mut().for_each(|form| form.0.push(keywords));
        let meets_an_earlier = !are_disjoint(&earlier, &forms, work, 0);
        earlier.extend(forms);
        meets_an_earlier
    })
}

fn are_disjoint<'a>(
    left: &[Form<'a>],
    right: &[Form<'a>],
    work: &mut Expansion<'a>,
    nesting: usize,
) -> bool {
    left.iter().all(|one| right.iter().all(|other| is_disjoint(one, other, work, nesting)))
}

fn is_disjoint<'a>(
    one: &Form<'a>,
    other: &Form<'a>,
    work: &mut Expansion<'a>,
    nesting: usize,
) -> bool {
    let size = |form: &Form<'_>| {
        let lists = form.all("enum").chain(form.all("type"));
        1 + form.0.len() + lists.map(|it| as_list(it).len()).sum::<usize>()
    };
    if !work.spend(size(one).saturating_mul(size(other))) {
        return false;
    }
    if let (Some(own), Some(others)) = (one.values(), other.values()) {
        return !own.iter().any(|value| others.iter().any(|it| may_be_equal(value, it)));
    }
    let differ_in = |key| {
        let [own, others] = [one, other].map(|form| work.forms(&form.property(key)));
        work.spend(1)
            && own
                .is_ok_and(|own| others.is_ok_and(|it| are_disjoint(&own, &it, work, nesting + 1)))
    };
    let (shared, mut apart) = (one.types() & other.types(), Types::NONE);
    if is_below(one, other) || is_below(other, one) {
        apart = apart | Types::NUMBER;
    }
    if shared.admits(Types::OBJECT)
        && nesting < MAX_NESTING
        && one.required().chain(other.required()).any(differ_in)
    {
        apart = apart | Types::OBJECT;
    }
    shared & apart == shared
}

/// Whether all numbers of `low` are less than all of `high`.
fn is_below(low: &Form<'_>, high: &Form<'_>) -> bool {
    let bounds = |form: &Form<'_>, closed, open| {
        let closed = form.all(closed).map(|bound| (bound, false));
        let all = closed.chain(form.all(open).map(|bound| (bound, true)));
        all.filter_map(|(bound, is_open)| Some((bound.as_f64()?, is_open))).collect::<Vec<_>>()
    };
    let floors = bounds(high, "minimum", "exclusiveMinimum");
    bounds(low, "maximum", "exclusiveMaximum").into_iter().any(|(top, is_open)| {
        floors.iter().any(|&(floor, too)| top < floor || (top == floor && (is_open || too)))
    })
}

/// To a schema, 1 and 1.0 are equal, inside a list too.
fn may_be_equal(left: &Value, right: &Value) -> bool {
    match (left, right) {
        (Value::Array(_), Value::Array(_)) | (Value::Object(_), Value::Object(_)) => true,
        (Value::Number(left), Value::Number(right)) => left.as_f64() == right.as_f64(),
        _ => left == right,
    }
}
