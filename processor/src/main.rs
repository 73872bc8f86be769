use std::process::ExitCode;

fn main() -> ExitCode {
    opgate_bus::main("opgate-processor", opgate_processor::serve)
}
