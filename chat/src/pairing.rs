//! Advice on which drafter goes with a model. No config records that, so it follows from names.

/// Poolside's releases that have a drafter of their own. The rest take the plain one.
const OWN_DRAFTERS: [&str; 3] = ["FP8", "NVFP4", "INT4"];

/// What to tell somebody who serves the Laguna model `name` without a drafter.
pub(crate) fn hint(name: &str) -> String {
    let drafter = drafter_of(name).unwrap_or_else(|| {
        "and the DFlash drafter of this model's release, such as poolside/Laguna-S-2.1-DFlash-INT4 \
         for poolside/Laguna-S-2.1-INT4"
            .to_owned()
    });
    format!("decoding without a drafter; for the same tokens in fewer steps, add --draft {drafter}")
}

fn drafter_of(name: &str) -> Option<String> {
    let name = name.to_ascii_uppercase();
    let (size, rest) = ["XS", "S"]
        .into_iter()
        .find_map(|size| Some((size, name.rsplit_once(&format!("LAGUNA-{size}-2.1"))?.1)))?;
    let release = OWN_DRAFTERS.iter().find(|release| rest.starts_with(&format!("-{release}")));
    let suffix = release.map(|release| format!("-{release}")).unwrap_or_default();
    Some(format!("poolside/Laguna-{size}-2.1-DFlash{suffix}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hint_names_the_drafter_of_the_release() {
        for (model, ending) in [
            ("poolside/Laguna-XS-2.1-INT4", "--draft poolside/Laguna-XS-2.1-DFlash-INT4"),
            ("/models/laguna-s-2.1-nvfp4/", "--draft poolside/Laguna-S-2.1-DFlash-NVFP4"),
            ("someone/Laguna-S-2.1-W8A16", "--draft poolside/Laguna-S-2.1-DFlash"),
            (".", "for poolside/Laguna-S-2.1-INT4"),
        ] {
            assert!(hint(model).ends_with(ending), "{}", hint(model));
        }
    }
}
