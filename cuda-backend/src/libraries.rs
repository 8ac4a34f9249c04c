//! Where NVIDIA's libraries are installed, besides the folders that the system's loader searches.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

/// A folder, as a variable and a path under it. No variable is the root, and `*` ends a prefix.
type Place = (Option<&'static str>, &'static str);

/// Where pip puts packages, the most deliberate choice first.
const PACKAGES: [Place; 13] = [
    (Some("VIRTUAL_ENV"), "lib/python3*/site-packages"),
    (Some("VIRTUAL_ENV"), "Lib/site-packages"),
    (Some("CONDA_PREFIX"), "lib/python3*/site-packages"),
    (Some("CONDA_PREFIX"), "Lib/site-packages"),
    // The guide's `pip install --target`.
    (Some("HOME"), ".local/share/nvrtc"),
    (Some("HOME"), ".local/lib/python3*/site-packages"),
    (Some("APPDATA"), "Python/Python3*/site-packages"),
    (Some("LOCALAPPDATA"), "Programs/Python/Python3*/Lib/site-packages"),
    (Some("ProgramFiles"), "Python3*/Lib/site-packages"),
    (None, "usr/local/lib/python3*/dist-packages"),
    (None, "usr/local/lib*/python3*/site-packages"),
    (None, "usr/lib/python3/dist-packages"),
    (None, "usr/lib*/python3*/site-packages"),
];

/// Where the CUDA toolkit is, from NVIDIA or from conda.
const TOOLKITS: [Place; 5] = [
    (Some("CUDA_PATH"), ""),
    (Some("CUDA_HOME"), ""),
    (Some("CONDA_PREFIX"), ""),
    (Some("CONDA_PREFIX"), "Library"),
    (None, "usr/local/cuda*"),
];

/// Within a package or a toolkit: Linux's, then Windows's.
const LIBRARY_FOLDERS: [&str; 5] = ["lib", "lib64", "bin", "bin/x64", "bin/x86_64"];

/// The files called `name`, best first. `packages` are the folders of pip's `nvidia` to look in.
pub(crate) fn installed(name: &str, packages: &[&str]) -> Vec<PathBuf> {
    // On Windows anyone may make folders in the root.
    let root = cfg!(unix).then(|| Path::new("/"));
    installed_in(root, &|variable| std::env::var_os(variable), name, packages)
}

fn installed_in(
    root: Option<&Path>,
    variables: &dyn Fn(&str) -> Option<OsString>,
    name: &str,
    packages: &[&str],
) -> Vec<PathBuf> {
    let folders = |(variable, pattern): Place| {
        let start = variable.map_or(root.map(PathBuf::from), |it| variables(it).map(PathBuf::from));
        // An empty or relative value would load code from the working directory.
        start.filter(|start| start.is_absolute()).map_or(Vec::new(), |start| expand(start, pattern))
    };
    let in_site = |site: PathBuf| packages.iter().map(move |it| site.join("nvidia").join(it));
    let from_pip = PACKAGES.into_iter().flat_map(folders).flat_map(in_site);
    let homes = from_pip.chain(TOOLKITS.into_iter().flat_map(folders));
    let files = homes.flat_map(|home| LIBRARY_FOLDERS.map(|folder| home.join(folder).join(name)));
    files.filter(|file| file.is_file()).collect()
}

fn expand(start: PathBuf, pattern: &str) -> Vec<PathBuf> {
    pattern.split_terminator('/').fold(vec![start], |folders, part| {
        let Some(prefix) = part.strip_suffix('*') else {
            return folders.iter().map(|folder| folder.join(part)).collect();
        };
        let entries = folders.iter().flat_map(std::fs::read_dir).flatten().flatten();
        let named = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
        let mut found: Vec<PathBuf> = named.map(|entry| entry.path()).collect();
        found.sort();
        found
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_usual_installation_is_found_in_order() {
        let root = std::env::temp_dir().join(format!("laguna-libraries-{}", std::process::id()));
        let folders = [
            "VIRTUAL_ENV/lib/python3.12/site-packages/nvidia/cu13/lib",
            "VIRTUAL_ENV/Lib/site-packages/nvidia/cu13/bin/x86_64",
            "CONDA_PREFIX/Lib/site-packages/nvidia/cuda_nvrtc/bin",
            "HOME/.local/share/nvrtc/nvidia/cu13/lib",
            "HOME/.local/lib/python3.9/site-packages/nvidia/cuda_nvrtc/lib",
            "APPDATA/Python/Python312/site-packages/nvidia/cuda_nvrtc/bin",
            "usr/local/lib/python3.11/dist-packages/nvidia/cu13/lib",
            "usr/local/lib64/python3.13/site-packages/nvidia/cu13/lib",
            "CUDA_PATH/bin/x64",
            "CONDA_PREFIX/Library/bin",
            "usr/local/cuda-12.4/lib64",
        ];
        let files = folders.map(|folder| root.join(folder).join("library"));
        for file in &files {
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, "").unwrap();
        }
        let variables = |name: &str| Some(root.join(name).into());
        let found = installed_in(Some(&root), &variables, "library", &["cu13", "cuda_nvrtc"]);
        std::fs::remove_dir_all(&root).unwrap();
        assert_eq!(found, files);
    }
}
