//! Builds `keeper/` a second time, as the shared library that the binary embeds for its templates.
//! It also says which WebAssembly guest to embed, if any. Stable cargo cannot depend on another crate's shared library, hence the nested build.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=keeper");
    println!("cargo::rerun-if-changed=Cargo.lock");
    let variable = |name| env::var(name).expect("cargo sets it");
    println!("cargo::rerun-if-env-changed=TOOLCELL_GUEST");
    let guest = env::var_os("TOOLCELL_GUEST").map(|path| std::fs::read(path).expect("TOOLCELL_GUEST names a file"));
    std::fs::write(PathBuf::from(variable("OUT_DIR")).join("guest.wasm.gz"), guest.unwrap_or_default())
        .expect("it is writable");
    if variable("CARGO_CFG_TARGET_OS") != "linux" {
        return;
    }
    let (target, folder) = (variable("TARGET"), PathBuf::from(variable("OUT_DIR")).join("keeper"));
    let status = Command::new(variable("CARGO"))
        .args(["rustc", "--package", "toolcell-keeper", "--lib", "--crate-type", "cdylib", "--profile", "keeper"])
        .args(["--features", "dlmalloc", "--locked", "--target", &target, "--target-dir"])
        .arg(&folder)
        // Lints and a fuzzer's instrumentation are meant for the outer build.
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env_remove("CARGO_ENCODED_RUSTFLAGS")
        .env_remove("RUSTFLAGS")
        .status()
        .expect("cargo starts");
    assert!(status.success(), "the keeper library did not build");
    let library = folder.join(target).join("keeper/libtoolcell_keeper.so");
    println!("cargo::rustc-env=TOOLCELL_KEEPER_LIBRARY={}", library.display());
}
