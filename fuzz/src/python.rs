//! The checks for which CPython is the judge. `oracle.py` is the other half.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::{LazyLock, Mutex};

use serde_json::{Value, json};
use toolcell::runtime::source::{may_end_in_value, source_of_text};
use toolcell::stub::ToolSpec;

static ORACLE: LazyLock<Mutex<Child>> = LazyLock::new(|| {
    let mut command = Command::new("python3");
    command.args(["-I", "-W", "ignore", "-c", include_str!("../oracle.py")]);
    Mutex::new(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap())
});

fn ask(question: Value) -> Value {
    let (mut oracle, mut answer) = (ORACLE.lock().unwrap(), String::new());
    oracle.stdin.as_mut().unwrap().write_all(format!("{question}\n").as_bytes()).unwrap();
    BufReader::new(oracle.stdout.as_mut().unwrap()).read_line(&mut answer).unwrap();
    serde_json::from_str(&answer).unwrap_or_else(|_| panic!("Python rejects {question}"))
}

/// The module compiles, holds no code but its own, and sends each name exactly as it was given.
pub fn stub(data: &[u8]) {
    let text = String::from_utf8_lossy(data);
    let fields: Vec<_> = text.split('|').collect();
    let spec = |fields: &[&str]| {
        let described = |key: &&str| {
            (key.to_string(), serde_json::from_str(key).unwrap_or_else(|_| json!({"description": key, "default": key})))
        };
        let (properties, required) =
            (fields.iter().skip(2).map(described).collect::<serde_json::Map<_, _>>(), fields.get(3));
        let input_schema = json!({"properties": properties, "required": [required]});
        ToolSpec {
            name: fields[0].into(),
            description: fields.get(1).unwrap_or(&"").to_string(),
            input_schema,
            toolset: fields.get(1).map(|&text| text.into()),
            ..ToolSpec::default()
        }
    };
    let specs: Vec<_> = fields.chunks(6).map(spec).collect();
    let stub = crate::within_memory((8 << 20) + 2000 * data.len(), || {
        toolcell::stub::generate(&specs.iter().collect::<Vec<_>>())
    });
    let keys =
        |spec: &ToolSpec| spec.input_schema["properties"].as_object().unwrap().keys().cloned().collect::<Vec<_>>();
    let expected: Vec<_> = specs.iter().map(|spec| json!([spec.name, keys(spec)])).collect();
    assert_eq!(ask(json!({"stub": stub.source, "functions": stub.functions})), json!(expected));
}

/// No script that ends in a value is taken for one that does not, and blunting a coding line changes no code.
pub fn source(data: &[u8]) {
    let Ok(text) = str::from_utf8(data) else { return };
    let source = source_of_text(text.into());
    let verdict = ask(json!({"text": text, "source": str::from_utf8(&source).unwrap()}));
    assert!(verdict != "changed" && (verdict != "value" || may_end_in_value(&source)), "{verdict}");
}
