//! A view of this machine's files, as the `--mount` options that every container engine takes.

use std::path::Path;

use tempfile::TempDir;
use toolcell_keeper::{Access, View};

use super::private_folder;
use crate::error::Context;
use crate::{Error, Result};

/// What covers hidden paths is made in `folder`.
pub fn options(shared: &View, folder: &mut Option<TempDir>) -> Result<Vec<String>> {
    let option = |(path, access): &(std::path::PathBuf, Access)| {
        if path.is_symlink() {
            return Err(Error::invalid(format_args!(
                "{} is a link that the host trusts, and a container cannot keep a script from replacing it; \
                 put the real file there, or make the workspace read-only",
                path.display()
            )));
        }
        let source = match access {
            Access::Hidden => {
                let made = folder.take().map_or_else(private_folder, Ok)?;
                &cover(folder.insert(made).path(), path.is_dir()).context("hide a path")?
            }
            _ => path,
        };
        let mode = if *access == Access::Write { "" } else { ",readonly" };
        Ok(format!("--mount=type=bind,{},{}{mode}", field("source", source)?, field("destination", path)?))
    };
    shared.entries.iter().map(option).collect()
}

fn cover(folder: &Path, is_folder: bool) -> std::io::Result<std::path::PathBuf> {
    let path = folder.join(if is_folder { "no-folder" } else { "no-file" });
    if !path.exists() {
        if is_folder { std::fs::create_dir(&path) } else { std::fs::write(&path, "") }?;
        crate::sandbox::os::set_mode(&path, if is_folder { 0o500 } else { 0 })?;
    }
    Ok(path)
}

/// The option is a line of CSV.
fn field(name: &str, path: &Path) -> Result<String> {
    let text = path.to_str().filter(|text| !text.contains(char::is_control));
    let text = text.ok_or("a container cannot mount a path that is not one line of UTF-8").blame(path.display())?;
    Ok(format!("\"{name}={}\"", text.replace('"', "\"\"")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_cannot_add_a_field() {
        let shared = View { entries: vec![("/a\",source=/".into(), Access::Read)], ..View::default() };
        let expected = r#"--mount=type=bind,"source=/a"",source=/","destination=/a"",source=/",readonly"#;
        assert_eq!(options(&shared, &mut None).unwrap(), [expected]);
    }
}
