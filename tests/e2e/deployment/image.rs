//! These tests cover the Dockerfile, as far as it can be checked without building it.

use std::process::Command;

use testbed::tailrace;

use super::tools::{output, read, repository};

/// This function returns the argument of the last instruction of a kind.
pub fn instruction(name: &str) -> String {
    let file = read(repository("docker/Dockerfile")).replace("\\\n", " ");
    let argument = file
        .lines()
        .rev()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
    argument
        .unwrap_or_else(|| panic!("the Dockerfile has no {name}"))
        .to_owned()
}

pub fn entrypoint() -> Vec<String> {
    serde_json::from_str(&instruction("ENTRYPOINT")).expect("an ENTRYPOINT without a shell, which would keep SIGTERM")
}

#[test]
fn the_image_is_built_with_the_workspaces_rust() {
    let builder = format!("FROM rust:{}-", env!("CARGO_PKG_RUST_VERSION"));
    assert!(
        read(repository("docker/Dockerfile")).contains(&builder),
        "the Dockerfile lacks {builder}"
    );
}

#[test]
fn the_image_installs_each_library_that_the_binary_needs() {
    let headers = output(Command::new("objdump").arg("--private-headers").arg(tailrace::binary())).unwrap();
    let libraries: Vec<&str> = headers
        .lines()
        .filter_map(|line| line.trim().strip_prefix("NEEDED"))
        .collect();
    assert!(!libraries.is_empty(), "{headers}");
    let setup = instruction("RUN");
    for library in libraries {
        let package = match library.trim().split('.').next().unwrap() {
            "libssl" | "libcrypto" => "libssl3",
            "libz" => "zlib1g",
            // Every Debian has these.
            "libc" | "libm" | "libgcc_s" | "libstdc++" => continue,
            loader if loader.starts_with("ld-linux") => continue,
            other => panic!("the binary needs {other}; install its package in the Dockerfile, and name it here"),
        };
        assert!(
            setup.split_whitespace().any(|word| word == package),
            "the image lacks {package}"
        );
    }
}
