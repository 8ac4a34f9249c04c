//! Makes a shader report on its own accesses to arrays.

use fancy_regex::Regex;

/// Loads that one thread can record.
pub(super) const MOST_LOADS: u32 = 4096;

/// A shader that notes in `report[0]` the highest site, from 1, at which an index was out of bounds.
/// If it `records`, a thread's part of `report` also lists its accesses as a site and a byte.
pub(super) struct Rewritten {
    pub source: String,
    /// The array of each site, and the bytes of one access.
    pub sites: Vec<(String, u32)>,
}

struct Array {
    name: String,
    length: String,
    element_bytes: u32,
    is_bound: bool,
}

fn arrays(source: &str) -> Vec<Array> {
    let declared = r"var<(storage|workgroup)[^>]*> (\w+): array<(\w+(?:<\w+>)?)(?:, (.+))?>;";
    let array = |found: fancy_regex::Captures| {
        let name = found[2].to_owned();
        let length = found.get(4).map_or(format!("arrayLength(&{name})"), |it| it.as_str().into());
        let components = found[3].strip_prefix("vec").and_then(|it| it[..1].parse().ok());
        let element_bytes = 4 * components.unwrap_or(1);
        Array { name, length, element_bytes, is_bound: &found[1] == "storage" }
    };
    let declared = Regex::new(declared).expect("a valid pattern");
    declared.captures_iter(source).flatten().map(array).collect()
}

/// What lies between the brackets that `text` starts with, and what follows them.
fn bracketed(text: &str) -> Option<(&str, &str)> {
    let mut depth = 0;
    let is_last = |c| {
        depth += i32::from(c == '[') - i32::from(c == ']');
        depth == 0
    };
    let end = text.find(is_last).filter(|&end| end > 0)?;
    Some((&text[1..end], &text[end + 1..]))
}

fn watch(
    mut text: &str,
    arrays: &[Array],
    records: bool,
    sites: &mut Vec<(String, u32)>,
) -> String {
    let mut out = String::new();
    while let Some(open) = text.find('[') {
        let before = &text[..open];
        let name = before.rsplit(|c: char| !c.is_alphanumeric() && c != '_').next();
        out += before;
        let Some(array) = arrays.iter().find(|array| Some(&array.name[..]) == name) else {
            out.push('[');
            text = &text[open + 1..];
            continue;
        };
        let (index, rest) = bracketed(&text[open..]).expect("brackets match");
        let index = watch(index, arrays, records, sites);
        // A second index picks one component of the element.
        let (within, bytes) = bracketed(rest).map_or(("0u", array.element_bytes), |it| (it.0, 4));
        sites.push((array.name.clone(), bytes));
        let (site, Array { length, element_bytes, .. }) = (sites.len(), array);
        let checked = format!("watch({site}u, {index}, {length})");
        out += &if records && array.is_bound {
            format!("[record({site}u, {checked}, {element_bytes}u, 4u * ({within}))]")
        } else {
            format!("[{checked}]")
        };
        text = rest;
    }
    out + text
}

pub(super) fn rewrite(source: &str, binding: usize, records: bool) -> Rewritten {
    let lines = source.lines().filter(|line| !line.trim_start().starts_with("//"));
    let (source, mut sites) = (lines.collect::<Vec<_>>().join("\n"), Vec::new());
    let source = watch(&source, &arrays(&source), records, &mut sites);

    let (helpers, main) = source.split_once("@compute @workgroup_size(THREADS)").expect("an entry");
    let (signature, body) = main.split_once(" {\n").expect("a body");
    let builtin = Regex::new(r"@builtin\(\w+\) (\w+)").expect("a valid pattern");
    let names: Vec<_> =
        builtin.captures_iter(signature).flatten().map(|it| it[1].to_owned()).collect();
    let inner = builtin.replace_all(signature, "$1").replace("fn main", "fn watched");
    let start = if records { "recorded = thread * 2u * MOST_LOADS + 1u;" } else { "" };
    let source = format!(
        "{helpers}{inner} {{\n{body}

@group(0) @binding({binding}) var<storage, read_write> report: array<atomic<u32>>;
const MOST_LOADS = {MOST_LOADS}u;
var<private> stray: u32;
var<private> recorded: u32;

fn watch(site: u32, index: u32, length: u32) -> u32 {{
    stray = max(stray, select(0u, site, index >= length));
    return index;
}}

fn record(site: u32, index: u32, bytes: u32, within: u32) -> u32 {{
    atomicStore(&report[recorded], site);
    atomicStore(&report[recorded + 1u], index * bytes + within);
    recorded += 2u;
    return index;
}}

@compute @workgroup_size(THREADS){signature} {{
    {start}
    watched({});
    if stray != 0u {{
        atomicMax(&report[0], stray);
    }}
}}",
        names.join(", ")
    );
    Rewritten { source, sites }
}
