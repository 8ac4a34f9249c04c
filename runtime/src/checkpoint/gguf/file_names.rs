//! What the names of GGUF files say: which parts make one model, and which model is meant.

use laguna_compiler::tensors::Role;

const EXTENSION: &str = ".gguf";

pub(crate) fn has_extension(name: &str) -> bool {
    name.to_ascii_lowercase().ends_with(EXTENSION)
}

/// For `STEM-00002-of-00003.gguf`, the stem and the count of parts.
fn split_name(name: &str) -> Option<(&str, u32)> {
    let number =
        |digits: &str| digits.parse().ok().filter(|&number: &u32| number > 0 && digits.len() == 5);
    let (rest, count) = name.strip_suffix(EXTENSION)?.rsplit_once("-of-")?;
    let (stem, index) = rest.rsplit_once('-')?;
    number(index).and(Some((stem, number(count)?)))
}

/// The names of all parts, given that of any. A file that is not split is its only part.
pub(super) fn part_names(name: &str) -> impl Iterator<Item = String> {
    let split = split_name(name);
    (1..=split.map_or(1, |(_, count)| count)).map(move |index| match split {
        Some((stem, count)) => format!("{stem}-{index:05}-of-{count:05}{EXTENSION}"),
        None => name.to_owned(),
    })
}

pub(crate) fn first_part(name: &str) -> String {
    part_names(name).next().expect("a GGUF has a part")
}

/// The GGUFs among sorted `names`, each by its first part. Those whose names suit `role` hide the
/// others; without them, the user gets to hear why the others do not suit.
pub(crate) fn models(names: &[String], role: Role) -> Vec<String> {
    let has = |name: &str, word| {
        name.rsplit('/').next().is_some_and(|file| file.to_ascii_lowercase().contains(word))
    };
    let is_model =
        |name: &&String| has_extension(name) && !has(name, "mmproj") && !has(name, "imatrix");
    let mut models: Vec<_> = names.iter().filter(is_model).map(|name| first_part(name)).collect();
    models.dedup();
    let suits = |name: &String| has(name, "dflash") == (role == Role::Drafter);
    if models.iter().any(suits) {
        models.retain(suits);
    }
    models
}

/// The model that `ORG/REPO:TAG` means, by llama.cpp's rules. The tag may also be a file's name.
#[cfg(feature = "hub")]
pub(crate) fn choose(
    names: &[String],
    tag: Option<&str>,
    role: Role,
) -> Result<Option<String>, String> {
    let models = models(names, role);
    // As a whole word, so that F16 does not find BF16, nor Q4_K find Q4_K_M.
    let tagged = |tag: &str| {
        let word = |text: &str| format!("-{}", text.to_ascii_lowercase().replace(['.', '/'], "-"));
        let tag = word(tag) + "-";
        models.iter().find(|name| word(name).contains(&tag)).cloned()
    };
    let Some(tag) = tag else {
        return Ok(tagged("Q4_K_M").or_else(|| tagged("Q8_0")).or(models.first().cloned()));
    };
    let named = names.iter().find(|name| *name == tag && has_extension(name));
    match named.map(|name| first_part(name)).or_else(|| tagged(tag)) {
        None if models.is_empty() => Err(format!("it has no GGUF files; leave out `:{tag}`")),
        None => Err(format!("there is no GGUF for `{tag}`; it has: {}", models.join(", "))),
        found => Ok(found),
    }
}

#[cfg(all(test, feature = "hub"))]
mod tests {
    use super::*;

    #[test]
    fn a_tag_is_a_whole_word_in_any_case_and_skips_what_is_not_the_model() {
        let names = [
            "UD-Q4_K_XL/m-UD-Q4_K_XL-00001-of-00002.gguf",
            "UD-Q4_K_XL/m-UD-Q4_K_XL-00002-of-00002.gguf",
            "m-BF16.gguf",
            "m-DFlash-BF16.gguf",
            "m-Q4_K_M.imatrix.gguf",
            "m.F16.gguf",
            "m.Q4_K_M.gguf",
        ]
        .map(String::from);
        let chosen = |tag, role| choose(&names, tag, role).map(Option::unwrap);
        for (tag, index) in [("q4_k_m", 6), ("F16", 5), ("BF16", 2), ("Q4_K_XL", 0), (&names[1], 0)]
        {
            assert_eq!(chosen(Some(tag), Role::Target).unwrap(), names[index], "{tag}");
        }
        assert_eq!(chosen(None, Role::Target).unwrap(), names[6]);
        assert_eq!(chosen(None, Role::Drafter).unwrap(), names[3]);
        assert_eq!(chosen(Some("BF16"), Role::Drafter).unwrap(), names[3]);
        assert!(chosen(Some("Q4_K"), Role::Target).unwrap_err().contains("it has: UD-Q4_K_XL/"));
    }
}
