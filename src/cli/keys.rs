//! `trainer keys`: every training key.

use clap::{ArgMatches, Command};

use super::Outcome;
use super::flags::switch;
use crate::args::reference;

pub fn command() -> Command {
    Command::new("keys")
        .about("List every training key, with its default")
        .arg(switch("schema", "Print a JSON Schema of the arguments file, for editors"))
}

pub fn run(matches: &ArgMatches) -> Outcome {
    if matches.get_flag("schema") {
        println!("{:#}", reference::schema());
    } else {
        let list = Command::new("trainer").args(reference::flags(false)).disable_help_flag(true);
        print!("{}", list.next_line_help(true).help_template("{all-args}").render_help().ansi());
    }
    Ok(())
}
