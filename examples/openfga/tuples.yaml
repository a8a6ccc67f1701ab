- user: user:anne
  relation: member
  object: team:design
- user: team:design#member
  relation: reader
  object: folder:plans
- user: folder:plans
  relation: parent
  object: doc:roadmap
- user: user:anne
  relation: writer
  object: doc:notes
- user: user:bo
  relation: writer
  object: doc:salaries
