//! Which NVRTC and which cards are taken.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use laguna_cuda::nvrtc;
use laguna_runtime::{Backend, DeviceSettings};
use laguna_tests::on_emulator;
use pollster::block_on;

const PACKAGES: &str = "lib/python3.12/site-packages/nvidia";

#[test]
#[ignore = "needs the CUDA emulator"]
fn nvrtc_is_chosen_by_the_version_of_the_driver() {
    let environment = concat!(env!("CARGO_TARGET_TMPDIR"), "/nvrtc-12");
    let version = || {
        let folder = Path::new(environment).join(PACKAGES).join("cuda_nvrtc/lib");
        fs::create_dir_all(&folder).unwrap();
        let emulator = Path::new(&env::var_os("LAGUNA_EMULATOR").unwrap()).join("emulator.so");
        fs::copy(emulator, folder.join("libnvrtc.so.12")).unwrap();
        nvrtc::version()
    };
    for (driver, major) in [("12040", 12), ("13000", 13), ("14000", 13)] {
        on_emulator(&[("LAGUNA_EMULATOR_DRIVER", driver), ("VIRTUAL_ENV", environment)], || {
            assert_eq!(version().unwrap().0, major);
        });
    }
    // Unless this machine has an NVRTC 12 of its own.
    on_emulator(&[("LAGUNA_EMULATOR_DRIVER", "12040")], || match nvrtc::version() {
        Ok((major, _)) => assert_eq!(major, 12),
        Err(error) => assert!(error.contains("NVRTC 13") && error.contains("-cu12"), "{error}"),
    });
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_from_pip_compiles_without_a_library_path() {
    const INNER: &str = "LAGUNA_INNER_TEST";
    let compiled = nvrtc::compile("empty", r#"extern "C" __global__ void empty() {}"#, (8, 6));
    assert!(!compiled.unwrap().cubin.is_empty());
    if env::var_os(INNER).is_some() {
        return;
    }
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let line = maps.lines().find(|line| line.contains("libnvrtc.so")).unwrap();
    let library = PathBuf::from(&line[line.find('/').unwrap()..]);
    let environment = tempfile::tempdir().unwrap();
    let package = environment.path().join(PACKAGES).join("cuda_nvrtc");
    fs::create_dir_all(&package).unwrap();
    symlink(library.parent().unwrap(), package.join("lib")).unwrap();
    let mut again = Command::new(env::current_exe().unwrap());
    again.args([std::thread::current().name().unwrap(), "--exact", "--include-ignored"]);
    again.env(INNER, "1").env("VIRTUAL_ENV", environment.path()).env_remove("LD_LIBRARY_PATH");
    let report = String::from_utf8(again.output().unwrap().stdout).unwrap();
    assert!(report.contains("1 passed"), "{report}");
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn old_cards_are_left_out() {
    let open = |ids: &[usize], count| {
        let mut settings = DeviceSettings::new(Backend::Cuda);
        (settings.device_ids, settings.card_count) = (ids.into(), count);
        block_on(settings.open()).map(|device| device.cards().len()).map_err(|it| it.to_string())
    };
    on_emulator(&[("LAGUNA_EMULATOR_OLD_CARDS", "0,2,4,5,6")], || {
        assert_eq!(laguna_cuda::usable_ids().unwrap(), [1, 3, 7]);
        assert_eq!([open(&[], None), open(&[], Some(2))], [Ok(3), Ok(2)]);
        assert!(open(&[], Some(4)).unwrap_err().contains("4 CUDA cards"));
        assert!(open(&[1, 2], None).unwrap_err().contains("card 2 is"));
    });
    on_emulator(&[("LAGUNA_EMULATOR_OLD_CARDS", "0,1,2,3,4,5,6,7")], || {
        assert!(open(&[], None).unwrap_err().contains("sm_80 or later"));
    });
}
